// The sign-in page. At a server's own address it takes a token; behind `dibs ui`, only the printed link
// works.

import { submitOnce } from "./actions.js";
import { signIn } from "./api.js";
import { h } from "./dom.js";
import { field } from "./parts.js";
import { problem } from "./words.js";

export function signInPage(why, onSignedIn) {
  const note = h("p.error", { role: "alert" }, why);
  if (location.protocol === "http:") {
    const advice = h("p", {}, "Run ", h("code", {}, "dibs ui"), " and open the last link that it prints.");
    return h("div.card.signin", {}, h("h1", {}, "Sign in"), note, advice);
  }
  const token = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
    placeholder: "dibs1_…",
  });
  const onsubmit = submitOnce(() =>
    signIn(token.value).then(onSignedIn, (error) => (note.textContent = problem(error))),
  );
  return h(
    "form.card.signin",
    { onsubmit },
    h("h1", {}, "Sign in"),
    note,
    field("Your token", token),
    h("button.primary", {}, "Sign in"),
    h("p.muted", {}, "An admin makes one with ", h("code", {}, "dibs token create"), "."),
  );
}
