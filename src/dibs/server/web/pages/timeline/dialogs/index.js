// The dialogs that the timeline opens. Each takes `timeline`, which page.js describes.

export { showDetails } from "./details.js";
export { showEditing, showNewBooking } from "./form.js";
export { showMyBookings } from "./mine.js";
