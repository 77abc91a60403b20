// Turns a job's output into a limited number of plain lines, roughly as a terminal would show them.
// biome-ignore-all lint/suspicious/noControlCharactersInRegex: The patterns match terminal escapes.

const MAX_LINES = 2000;
const MAX_COLUMNS = 2000;
const MAX_HELD = 4096;
const ESCAPE = /\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_X][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-Z\\`-~])/g;
const UNFINISHED = /\x1b(?:\[[0-?]*[ -/]*|[\]P^_X][^\x07\x1b\n]*\x1b?|[ -/]*)$/;
const CONTROL = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export class Screen {
  lines = [""];
  dropped = false;
  #afterCarriageReturn = false;
  #streams = new Map();

  /** Adds output. Each stream is decoded separately, since a character or an escape may span two chunks. */
  write(stream, bytes) {
    if (!this.#streams.has(stream)) this.#streams.set(stream, { decoder: new TextDecoder(), held: "" });
    const state = this.#streams.get(stream);
    const text = state.held + state.decoder.decode(bytes, { stream: true });
    state.held = text.slice(-MAX_HELD).match(UNFINISHED)?.[0] ?? "";
    const plain = text
      .slice(0, text.length - state.held.length)
      .replace(ESCAPE, "")
      .replace(CONTROL, "");
    for (const piece of plain.split(/([\r\n])/)) this.#put(piece);
    if (this.lines.splice(0, this.lines.length - MAX_LINES).length) this.dropped = true;
  }

  #put(piece) {
    if (piece === "\n") {
      this.lines.push("");
    } else if (piece && piece !== "\r") {
      const before = this.lines.pop();
      const line = this.#afterCarriageReturn ? piece : before + piece;
      this.lines.push(line.length > MAX_COLUMNS ? `…${line.slice(-MAX_COLUMNS)}` : line);
    }
    if (piece) this.#afterCarriageReturn = piece === "\r";
  }

  /** Adds a line that comes from the page, and not from the job. */
  addNote(text) {
    if (this.lines.at(-1) === "") this.lines.pop();
    this.lines.push(`── ${text} ──`, "");
    this.#streams.clear();
  }
}
