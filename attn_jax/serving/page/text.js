// Translates the text as it is typed, and sends only the paragraphs that have changed.

import { Failure, HUNG_MS, RETRY_MS, apiKey, ask, byId, choices, say, server } from "./common.js";
import { CHARACTERS_AT_ONCE, paragraphs } from "./paragraphs.js";

const PAUSE_MS = 250, SLOW_MS = 4000;
const keyOf = (text, { source, target }) => `${source} ${target} ${text}`;
const tell = (state, words) => say(byId("status"), state, words);
let known = new Map();  // the translations of paragraphs
let shown = [];  // in the place of each paragraph: a translation and its source, if any
let timer, request;  // the one that is open

// Shows what is known, with its earlier translation in the place of a changed paragraph. Returns the texts to send.
function show() {
  const text = byId("text").value, parts = paragraphs(text), now = choices();
  const found = parts.map((part) => known.get(keyOf(part.text, now))), current = new Set(parts.map((part) => part.text));
  const lacking = [...new Set(parts.filter((_, at) => found[at] === undefined).map((part) => part.text))];
  shown = parts.map(({ text: source }, at) => {
    if (found[at] !== undefined) return { source, translation: found[at] };
    const hasMoved = shown[at]?.source !== source && current.has(shown[at]?.source);
    return hasMoved ? undefined : shown[at];
  });
  const content = new DocumentFragment();
  let done = 0, fresh = "";
  parts.forEach((part, at) => {
    fresh += text.slice(done, part.start) + (found[at] ?? "");
    done = part.start + part.text.length;
    if (found[at] !== undefined || !shown[at]) return;
    content.append(fresh, Object.assign(document.createElement("span"), { className: "stale", textContent: shown[at].translation }));
    fresh = "";
  });
  content.append(fresh + text.slice(done));
  byId("translation").replaceChildren(content);
  byId("translation").lang = now.target;
  byId("copy").disabled = lacking.length > 0 || parts.length === 0;
  if (!lacking.length) markOverdue(false);
  return lacking;
}

// Grey text is enough while an answer is on its way, but not once the request has failed or is slow.
function markOverdue(isOverdue) {
  byId("translation").classList.toggle("overdue", isOverdue);
  byId("stale-note").hidden = !(isOverdue && byId("translation").textContent.trim());
}

async function send(lacking) {
  const limit = server.settings.charLimit, now = choices(), store = known;
  let characters = 0;
  const q = lacking.filter((text, at) => (characters += text.length) <= Math.min(CHARACTERS_AT_ONCE, limit) || at === 0);
  if ([...q[0]].length > limit) {
    throw new Failure(`A paragraph may have ${limit.toLocaleString("en")} characters. Split it with blank lines, or send it as a file.`, 413);
  }
  const doing = lacking.length > q.length ? `Translating, with ${lacking.length} parts to go…` : "Translating…";
  const slow = setTimeout(() => {
    tell("waiting", `${doing} Still waiting for the server.`);
    markOverdue(true);
  }, SLOW_MS);
  tell("waiting", doing);
  request = Object.assign(new AbortController(), { first: q[0], key: keyOf(q[0], now) });
  try {
    const options = { body: { q, ...now, ...apiKey() }, signal: request.signal, patience: HUNG_MS + 20 * q[0].length };
    const { translatedText } = await ask("translate", options);
    q.forEach((text, at) => store.set(keyOf(text, now), translatedText[at]));
    markOverdue(false);
  } catch (failure) {
    if (!request.signal.aborted) throw failure;
  } finally {
    clearTimeout(slow);
    request = null;
  }
}

async function translate() {
  if (request) {  // its loop will come to the change; but nobody should wait for a long paragraph that is gone
    const isWanted = show().some((text) => keyOf(text, choices()) === request.key);
    if (request.first.length > CHARACTERS_AT_ONCE && !isWanted) request.abort();
    return;
  }
  try {
    for (let lacking; (lacking = show()).length;) await send(lacking);
    tell("done", byId("text").value.trim() ? "Translated." : "Ready.");
  } catch (failure) {
    const mayPass = failure.isBusy || !failure.status;
    tell("failed", failure.message + (mayPass ? " Trying again…" : ""));
    markOverdue(true);
    if (mayPass && !timer) translateIn(RETRY_MS);
  }
}

function translateIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(() => {
    timer = null;
    translate();
  }, ms);
}

export function refreshTranslation() {
  if (show().length) tell("waiting", "Translating…");
  translateIn(PAUSE_MS);
}

// An answer that is still on its way goes into the old map.
export function forgetTranslations() {
  known = new Map();
}

export async function copy() {
  getSelection().selectAllChildren(byId("translation"));
  try {
    await navigator.clipboard.writeText(byId("translation").textContent);
    tell("done", "Copied.");
  } catch {  // a browser offers the clipboard only to loopback and to HTTPS
    tell("done", document.execCommand("copy") ? "Copied." : "The translation is selected. Press Ctrl+C to copy it.");
  }
}
