// Shows the attention behind the sentence at the cursor.

import { HUNG_MS, apiKey, ask, byId, choices, say, server } from "./common.js";
import { paragraphs } from "./paragraphs.js";

const tell = (state, words) => say(byId("view-status"), state, words);
const subject = () => JSON.stringify([byId("text").value, choices(), server.settings.startId]);
let subjectShown, request;

export async function showAttention() {
  const { value, selectionStart } = byId("text"), asked = subject();
  const cursor = Math.min(selectionStart, value.trimEnd().length);
  const part = paragraphs(value).find(({ start, text }) => start <= cursor && cursor <= start + text.length);
  request?.abort();
  const { signal } = request = new AbortController();
  if (!part) return tell("failed", "Put the cursor in a sentence first.");
  tell("waiting", "Drawing the attention…");
  try {
    const body = { q: part.text, cursor: [...value.slice(part.start, cursor)].length, ...choices(), ...apiKey() };
    const { html } = await ask("attention", { body, signal, patience: 5 * HUNG_MS });
    const view = Object.assign(document.createElement("iframe"), { id: "view", title: "Attention", sandbox: "allow-scripts", srcdoc: html });
    byId("view-place").replaceChildren(view);
    subjectShown = asked;
    markStaleView();
    tell("done", "The attention is shown below.");
  } catch (failure) {
    if (!signal.aborted) tell("failed", failure.message);
  }
}

export function markStaleView() {
  byId("view-note").hidden = !byId("view")?.classList.toggle("stale", subjectShown !== subject());
}

export function fitView({ source, data }) {
  if (source === byId("view")?.contentWindow) byId("view").style.height = `${Number(data.attentionHeight) + 4}px`;
}
