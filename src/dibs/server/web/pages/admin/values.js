// Converts between a quota or a group as the API has it, and the texts in the fields of its form.
// A field's key is that of the API, such as `gpu`, or has two parts, such as `guarantee.gpu`.

const BUILT_IN = { gpu: "GPUs", cpu: "CPUs", mem: "Memory", disk: "Disk" };
const NOT_RESOURCES = ["mem_peak", "gpu_mem"];
const TIME_LIMITS = {
  max_time: "Job's time limit",
  max_grace: "Grace period",
  max_booking_length: "Booking's length",
  max_booking_ahead: "Booking ahead",
};

/** Returns the text of each field that has one. A record that does not exist has none. */
export function textsOf(record) {
  const { resource = {}, guarantee = {}, ...plain } = record?.own ?? {};
  const prefixed = (prefix, values) => Object.entries(values).map(([name, one]) => [prefix + name, one]);
  const pairs = [
    ...prefixed("", plain),
    ...prefixed("resource.", resource),
    ...prefixed("guarantee.", guarantee),
  ];
  if (record?.members) pairs.push(["members", record.members.join(", ")]);
  return new Map(pairs.map(([key, value]) => [key, String(value)]));
}

/** Splits a list of members. A space does not separate names, so "Ada Lovelace" is never two users. */
export const namesIn = (text = "") => [
  ...new Set(
    text
      .split(/[,\n]/)
      .map((name) => name.trim())
      .filter(Boolean),
  ),
];

/** Builds the body of a request from the texts that have changed. An empty text unsets its field. */
export function requestFor(changed) {
  const body = {};
  for (const [key, text] of changed) {
    const [, first, name] = key.match(/^(\w+)\.?(.*)$/);
    const value = text || (first === "guarantee" ? "none" : "default");
    if (name) body[first] = { ...body[first], [name]: value };
    else body[key] = key === "members" ? namesIn(text) : value;
  }
  return body;
}

/** Lists a form's sets of fields. Each has a title, a line of help, and the key and label of each field. */
export function fieldSets(kind, resources) {
  const named = resources.filter((name) => !Object.hasOwn(BUILT_IN, name) && !NOT_RESOURCES.includes(name));
  const amounts = (builtIn, other) => [
    ...Object.entries(BUILT_IN).map(([name, label]) => [builtIn + name, label]),
    ...named.map((name) => [other + name, name]),
  ];
  const inherited = "An empty field is inherited, and “none” lifts the limit.";
  return [
    kind === "group" && {
      title: "Guarantee",
      help: "What the group can always get back from others, such as 4 GPUs or 64GiB.",
      fields: amounts("guarantee.", "guarantee."),
    },
    {
      title: "Most at once",
      help: `Amounts such as 2, 0.5 or 64GiB. ${kind === "user" ? inherited : "An empty field sets no limit."}`,
      fields: amounts("", "resource."),
    },
    {
      title: "Longest times",
      help: `Lengths such as 12h or 7d. ${inherited}`,
      fields: Object.entries(TIME_LIMITS),
    },
    {
      title: "Turn in the queue",
      help: "A weight of 2 gives twice the usual fair share.",
      fields: [
        ["weight", "Weight"],
        ["max_priority", "Highest priority"],
      ],
    },
  ].filter(Boolean);
}
