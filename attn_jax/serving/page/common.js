// What every part of the page uses: its elements, the user's choices, and requests to the server.

export const RETRY_MS = 2000, HUNG_MS = 60000;
export const server = { settings: null, languages: [] };  // as they were last read
export const byId = (id) => document.getElementById(id);
export const choices = () => ({ source: byId("source").value, target: byId("target").value });
export const apiKey = () => ({ api_key: byId("key").value });
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// A screen reader reads a status again whenever it is set, so the same words are not set twice.
export function say(element, state, words) {
  if (element.textContent !== words) element.textContent = words;
  element.dataset.state = state;
}

// `status` is 0 if there was no answer. `isBusy` says that the server asked for the request to be sent again.
export class Failure extends Error {
  constructor(message, status = 0, isBusy = false) {
    super(message);
    Object.assign(this, { status, isBusy });
  }
}

// Posts `body` if there is one, and returns the answer as JSON or as a blob. `patience` is in milliseconds.
export async function ask(path, { body, signal, patience, as = "json" } = {}) {
  const options = { signal: AbortSignal.any([signal, patience && AbortSignal.timeout(patience)].filter(Boolean)) };
  if (body instanceof FormData) Object.assign(options, { method: "POST", body });
  else if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } });
  let response, error;
  try {
    response = await fetch(path, options);
    if (response.ok) return await response[as]();
    error = (await response.json().catch(() => ({}))).error;
  } catch ({ name }) {
    throw new Failure(name === "TimeoutError" ? "The server does not answer." : "The server cannot be reached.");
  }
  if (!error) {  // the answer is a proxy's
    throw new Failure(`The server cannot be reached (HTTP ${response.status}).`, response.status < 500 ? response.status : 0);
  }
  if (response.status === 403) throw new Failure("Enter the right API key.", 403);
  const words = error.replace(/^(the|a|there|this) /, (word) => word[0].toUpperCase() + word.slice(1));
  throw new Failure(words, response.status, response.headers.has("Retry-After"));
}
