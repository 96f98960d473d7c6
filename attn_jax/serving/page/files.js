// Gives each file a row of its own, with its state, its progress, its link and its options.

import { Failure, HUNG_MS, RETRY_MS, apiKey, ask, byId, choices, pause, say, server } from "./common.js";

// A browser opens only six connections to a server, and typed text needs one of them.
const FILES_AT_ONCE = 2;
const PROGRESS_MS = 500, LONGEST_RETRY_MS = 30000, MOST_LISTED = 500;
const TABLE = /\.(csv|tsv|tab|xlsx)$/i;
const count = (number) => number.toLocaleString("en");
const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent, dir: "auto" });
const waiting = [];
let running = 0;

export function addFiles(files) {
  const rows = [...files].map((file) => new Row(file));
  rows[0]?.item.scrollIntoView({ block: "nearest" });
}

function startNext() {
  while (running < FILES_AT_ONCE && waiting.length) {
    running++;
    waiting.shift()().finally(() => {
      running--;
      startNext();
    });
  }
}

class Row {
  constructor(file) {
    this.file = file;
    this.item = byId("file-row").content.firstElementChild.cloneNode(true);
    this.part(".name").textContent = file.name;
    this.part(".column").hidden = !TABLE.test(file.name);
    this.part(".close").onclick = () => this.isOpen ? this.cancel() : this.remove();
    this.part("form").onsubmit = (event) => {
      event.preventDefault();
      this.item.focus();  // the form is about to be hidden, and would lose the keyboard's place
      this.enqueue();
    };
    byId("files").append(this.item);
    this.enqueue();
  }

  part(selector) {
    return this.item.querySelector(selector);
  }

  setState(state, words) {
    const hasOptions = !(this.part(".column").hidden && this.part(".encoding").hidden);
    this.isOpen = state === "waiting";
    say(this.part(".state"), state, words);
    this.part(".close").textContent = this.isOpen ? "Cancel" : "Remove";
    this.part("progress").hidden = !this.isOpen;
    this.part("form").hidden = this.isOpen || (state === "done" && !hasOptions);
    this.part("a").hidden = state !== "done";
    this.part("details").hidden = state !== "done" || !this.part("details li");
  }

  enqueue() {
    const { signal } = this.request = new AbortController();
    const fields = { ...choices(), ...Object.fromEntries(new FormData(this.part("form"))), file: this.file };
    URL.revokeObjectURL(this.part("a").href);
    this.part("progress").removeAttribute("value");
    this.setState("waiting", "Waiting for its turn…");
    waiting.push(() => this.translate(fields, signal).catch((failure) => signal.aborted || this.fail(failure)));
    startNext();
  }

  cancel() {
    this.request.abort();
    this.setState("cancelled", "Cancelled.");
  }

  remove() {
    URL.revokeObjectURL(this.part("a").href);
    this.item.remove();
    byId("file").focus({ preventScroll: true });
  }

  fail({ message }) {
    if (/ as encoding\b/.test(message)) this.part(".encoding").hidden = false;
    this.setState("failed", message.replace(/ as (column|encoding)\b/, " below"));
  }

  async translate(fields, signal) {
    const limit = server.settings.fileBytesLimit;
    if (this.file.size > limit) throw new Failure(`A file may have ${limit / 2 ** 20} MiB. Split it.`);
    // The browser refuses to read a file that was changed after it was chosen, and calls that a network error.
    await this.file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Failure("The file has changed, or cannot be read. Choose it again.");
    });
    const { translatedFileUrl, counts, toCheck } = await this.sendUntilTaken(fields, signal);
    // The page keeps the result, since the server's link ends with a restart, or after a while.
    const name = translatedFileUrl.split("/").pop(), download = decodeURIComponent(name.slice(name.indexOf(".") + 1));
    const href = URL.createObjectURL(await ask(`download_file/${name}`, { signal, as: "blob" }));
    Object.assign(this.part("a"), { href, download, textContent: `Download ${download}` });
    this.list(toCheck);
    this.setState("done", `${count(counts.translated)} translated, ${count(counts.kept)} kept on purpose, ${count(counts.check)} to check.`);
  }

  async sendUntilTaken(fields, signal) {
    const cancelled = new Promise((resolve) => signal.addEventListener("abort", resolve));
    for (let ms = RETRY_MS; ; ms = Math.min(2 * ms, LONGEST_RETRY_MS)) {
      signal.throwIfAborted();
      try {
        return await this.send(fields, signal);
      } catch (failure) {
        if (!failure.isBusy || signal.aborted) throw failure;
      }
      this.setState("waiting", "The server is busy. Trying again…");
      await Promise.race([pause(ms), cancelled]);
    }
  }

  async send(fields, signal) {
    const id = crypto.getRandomValues(new Uint32Array(3)).join(""), body = new FormData(), ended = new AbortController();
    for (const [name, value] of Object.entries({ ...apiKey(), progress_id: id, ...fields })) body.append(name, value);
    this.setState("waiting", "Sending…");
    this.follow(id, AbortSignal.any([signal, ended.signal]));
    return ask("translate_file", { body, signal }).finally(() => ended.abort());
  }

  async follow(id, signal) {
    while (await pause(PROGRESS_MS), !signal.aborted) {
      const { done, total } = await ask(`progress/${id}`, { signal, patience: HUNG_MS }).catch(() => ({}));
      if (!total || signal.aborted) continue;
      Object.assign(this.part("progress"), { max: total, value: done });
      this.setState("waiting", `Translating: ${count(done)} of ${count(total)} done…`);
    }
  }

  list(toCheck) {
    const items = toCheck.slice(0, MOST_LISTED).map(({ place, reason, source, translation }) => {
      const item = document.createElement("li");
      item.append(element("strong", `${place}: ${reason}`), element("p", source));
      if (translation !== source) item.append(element("div", translation));
      return item;
    });
    this.part("summary").textContent = items.length < toCheck.length ? `The first ${MOST_LISTED} places to check` : "Places to check";
    this.part("details ul").replaceChildren(...items);
  }
}
