// The dialog in which an admin changes a group, a user's quota or the default quota.
//
// A save sends only the fields that were changed, with the version that the form began from. If someone else
// has saved since, the server refuses. The form then takes in their changes, says so, and waits for Save again.

import { submitOnce } from "../actions.js";
import { get, request } from "../api.js";
import { h, update } from "../dom.js";
import { refreshNow } from "../live.js";
import { button, dialog, field, toast } from "../parts.js";
import { advice, plural, problem } from "../words.js";
import { fieldSets, namesIn, requestFor, textsOf } from "./values.js";

export const [EVERYONE, UNSET, CHANGED] = ["*", "none", "changed"];
const NAMES_SHOWN = 10;

/** Says where the API keeps a group or a quota, and what the page calls it. */
export function addressOf(kind, name) {
  if (kind === "default") return { path: "/default-quota", what: "the default quota" };
  const [list, what] = kind === "group" ? ["groups", `group ${name}`] : ["quotas", `the quota of ${name}`];
  return { path: `/${list}/${encodeURIComponent(name)}`, what };
}

async function latest(kind, name) {
  const all = await get(kind === "group" ? "/groups" : "/quotas");
  return all.find((one) => (one.name ?? one.user) === name && one.version !== UNSET);
}

function without(names, others) {
  const excluded = new Set(others);
  return names.filter((name) => !excluded.has(name));
}

const someOf = (names, most = NAMES_SHOWN) =>
  names.slice(0, most).join(", ") +
  (names.length > most ? ` and ${plural(names.length - most, "other")}` : "");

/** The fields of a form, which know the stored record that they began from. */
class Fields {
  #inputs = new Map();

  constructor(record) {
    this.#beginFrom(record);
  }

  #beginFrom(record) {
    this.version = record?.version ?? UNSET;
    this.stored = textsOf(record);
  }

  add(key, label, input) {
    input.value = this.stored.get(key) ?? "";
    this.#inputs.set(key, { label, input });
    return input;
  }

  #differs(key, text) {
    const stored = this.stored.get(key) ?? "";
    const plain = key === "members" ? (list) => namesIn(list).sort().join() : (value) => value;
    return plain(text) !== plain(stored);
  }

  changed() {
    const texts = [...this.#inputs].map(([key, { input }]) => [key, input.value.trim()]);
    return new Map(texts.filter(([key, text]) => this.#differs(key, text)));
  }

  /** Takes in what someone else has stored, keeps the reader's own changes, and describes the former. */
  merge(record) {
    const [own, before, lines] = [this.changed(), this.stored, []];
    this.#beginFrom(record);
    for (const key of record ? new Set([...before.keys(), ...this.stored.keys()]) : []) {
      const [was, is] = [before.get(key) ?? "", this.stored.get(key) ?? ""];
      const { label = key, input = {} } = this.#inputs.get(key) ?? {};
      if (was === is) continue;
      if (key === "members") {
        const [added, removed] = [without(namesIn(is), namesIn(was)), without(namesIn(was), namesIn(is))];
        input.value = [...new Set([...without(namesIn(input.value), removed), ...added])].join(", ");
        if (added.length) lines.push(`Members added: ${someOf(added)}.`);
        if (removed.length) lines.push(`Members removed: ${someOf(removed)}.`);
      } else {
        const clash = own.has(key) && own.get(key) !== is;
        if (!own.has(key)) input.value = is;
        lines.push(`${label}: now ${is || "empty"}.${clash ? " Saving replaces that with yours." : ""}`);
      }
    }
    return lines;
  }

  /** Words an error. If it begins with a field's key, this puts the label there, and names the input. */
  explain(error) {
    const [start, first, name] = error.message.match(/^(?:(guarantee): )?([\w.-]+): /) ?? [];
    const keys = first ? [`${first}.${name}`] : [name, `resource.${name}`];
    const { label, input } = keys.map((key) => this.#inputs.get(key)).find(Boolean) ?? {};
    const message = `${label}: ${error.message.slice(start?.length)}`;
    return { text: problem(label ? { ...error, message } : error), input };
  }
}

const textInput = (more) =>
  h("input", { autocomplete: "off", autocapitalize: "none", spellcheck: "false", ...more });

function membersField(fields) {
  const help = h("small", { id: "members-help" });
  const count = () =>
    update(
      help,
      `${plural(namesIn(input.value).length, "member")}. Put a comma or a new line between names.`,
    );
  const attributes = { rows: 3, autocapitalize: "none", spellcheck: "false", oninput: count };
  const input = fields.add(
    "members",
    "Members",
    h("textarea", { ...attributes, "aria-describedby": help.id }),
  );
  count();
  return [h("div", {}, field("Members", input), help), count];
}

function fieldSet(fields, { title, help, fields: pairs }) {
  const one = ([key, label]) => field(label, fields.add(key, `${title}, ${label}`, textInput()));
  return h("fieldset", {}, h("legend", {}, title), h("div", {}, pairs.map(one)), h("small", {}, help));
}

/** Opens the dialog. `kind` is `group`, `user` or `default`. Without a `name`, the dialog asks for one. */
export function edit(kind, name, record, siteResources) {
  const fields = new Fields(record);
  const resources = { ...siteResources, ...record?.limits, ...record?.own.resource, ...record?.guarantee };
  const nameInput = !name && textInput();
  const [members, countMembers] = kind === "group" ? membersField(fields) : [];
  const notice = h("div.notice", { role: "alert" });

  async function takeInOthers(chosen, what) {
    const [isNew, current] = [fields.version === UNSET, await latest(kind, chosen)];
    const lines = fields.merge(current);
    countMembers?.();
    if (nameInput) nameInput.readOnly = true;
    const changed = isNew ? "exists already" : "has changed meanwhile";
    const next = current ? "The form now has both sets of changes." : "Saving makes it again.";
    const happened = current ? changed : "has been removed meanwhile";
    return { text: `Not saved, because ${what} ${happened}. ${next}`, lines };
  }

  /** Returns the text to show, and either `done` or what the reader should look at. */
  async function save() {
    const chosen = name ?? nameInput.value.trim();
    const { path, what } = addressOf(kind, chosen);
    const changed = fields.changed();
    // Such a name would lead the request to another address.
    if (!/^[^./][^/]*$/.test(chosen))
      return { text: "Give a name that has no slash, and begins with a letter or digit.", input: nameInput };
    if (!changed.size && fields.version !== UNSET)
      return { text: `Nothing in ${what} needed changing.`, done: true };
    if (!changed.size && kind !== "group") return { text: "Fill in at least one limit." };
    try {
      const { notes } = await request("PATCH", path, { ...requestFor(changed), if_version: fields.version });
      return { text: [`Saved ${what}.`, ...notes.map(advice)].join(" "), done: true };
    } catch (error) {
      if (error.code === CHANGED) return takeInOthers(chosen, what);
      if (error.message.startsWith(`${kind}: `)) return { text: problem(error), input: nameInput };
      throw error;
    }
  }

  async function onsubmit(event) {
    let outcome;
    await submitOnce(async () => (outcome = await save().catch((error) => fields.explain(error))))(event);
    if (!outcome) return;
    const { text, done, input, lines = [] } = outcome;
    // The reader may have closed the dialog without waiting for the answer.
    if (done || !box.open) {
      box.close();
      toast(text);
      return refreshNow();
    }
    const items = lines.map((line) => h("li", {}, line));
    update(notice, h("p", {}, text), items.length > 0 && h("ul", {}, items));
    for (const one of form.elements) one.ariaInvalid = one === input ? "true" : null;
    input?.focus();
  }

  const form = h(
    "form.limits",
    { onsubmit },
    nameInput && field(kind === "group" ? "Name" : "User", nameInput),
    members,
    fieldSets(kind, Object.keys(resources)).map((set) => fieldSet(fields, set)),
    h(
      "footer",
      {},
      notice,
      h(
        "div.actions",
        {},
        button("Cancel", () => box.close()),
        h("button.primary", { type: "submit" }, "Save"),
      ),
    ),
  );
  const box = dialog(
    name ? `Change ${addressOf(kind, name).what}` : `New ${kind === "group" ? kind : "quota"}`,
    form,
  );
}
