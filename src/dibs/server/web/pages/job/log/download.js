// Saves the whole of a log as a file. A plain link could not, since every request needs the session's key.

import { streamLines } from "../../api.js";
import { h } from "../../dom.js";
import { button, toast } from "../../parts.js";
import { problem, size } from "../../words.js";

const PART_BYTES = 16 * 2 ** 20; // A browser may move a blob to its disk, which it cannot do with an array.

function decoded(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

async function fetchLog(path, query, signal, onProgress) {
  const blobs = [];
  let [parts, total] = [[], 0];
  for await (const chunk of streamLines(path, query, signal)) {
    if (chunk.end) return new Blob([...blobs, ...parts], { type: "text/plain" });
    parts.push(decoded(chunk.data));
    total += parts.at(-1).length;
    if (total < (blobs.length + 1) * PART_BYTES) continue;
    blobs.push(new Blob(parts));
    parts = [];
    onProgress(total);
  }
  throw new Error("the stream was cut short");
}

/** `options` returns the attempt and the stream to save. */
export function downloadButton(id, path, options, signal) {
  let running = null;

  async function download({ detail }) {
    if (running || detail > 1) return detail > 1 || running.abort();
    const { attempt, stream } = options();
    running = new AbortController();
    const stopped = AbortSignal.any([signal, running.signal]);
    element.textContent = "Stop the download";
    try {
      const onProgress = (bytes) => (element.textContent = `Stop the download (${size(bytes)})`);
      const href = URL.createObjectURL(await fetchLog(path, { attempt, stream }, stopped, onProgress));
      const name = `job-${id}-attempt-${attempt}${stream === "both" ? "" : `-${stream}`}.log`;
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      toast(stopped.aborted ? "The download was stopped." : `Nothing was saved. ${problem(error)}`);
    }
    [running, element.textContent] = [null, "Download"];
  }

  const element = button("Download", download);
  return element;
}
