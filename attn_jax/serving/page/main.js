// Connects the page's controls to its parts, and keeps them in step with the server.

import { fitView, markStaleView, showAttention } from "./attention.js";
import { HUNG_MS, RETRY_MS, ask, byId, choices, pause, say, server } from "./common.js";
import { addFiles } from "./files.js";
import { copy, forgetTranslations, refreshTranslation } from "./text.js";

function changed() {
  if (!server.settings) return;
  markStaleView();
  refreshTranslation();
  history.replaceState({ ...choices(), text: byId("text").value }, "");
}

function offer(select, codes, wanted) {
  const nameOf = (code) => `${server.languages.find((language) => language.code === code).name} (${code})`;
  const chosen = wanted.find((code) => codes.includes(code));
  select.replaceChildren(...codes.map((code) => new Option(nameOf(code), code, false, code === chosen)));
}

function offerTargets(wanted) {
  const { targets } = server.languages.find((language) => language.code === byId("source").value);
  offer(byId("target"), targets, [wanted, server.settings.language.target.code]);
  changed();
}

// A server that was restarted may have another model, other languages, or a key.
async function catchUpWithServer() {
  const settings = await ask("frontend/settings", { patience: HUNG_MS });
  if (settings.startId === server.settings?.startId) return;
  const languages = await ask("languages", { patience: HUNG_MS });
  const { source, target } = server.settings ? choices() : history.state ?? {};
  byId("languages-note").hidden = !server.settings || JSON.stringify(languages) === JSON.stringify(server.languages);
  Object.assign(server, { settings, languages });
  byId("key-label").hidden = !settings.keyRequired;
  byId("show").hidden = !settings.attention;
  byId("file").accept = settings.supportedFilesFormat.join();
  byId("file").disabled = false;
  forgetTranslations();
  const sources = languages.filter((language) => language.targets.length).map((language) => language.code);
  offer(byId("source"), sources, [source, settings.language.source.code]);
  offerTargets(target);
}

byId("text").value ||= history.state?.text ?? "";
byId("source").onchange = () => offerTargets(byId("target").value);
byId("target").onchange = byId("key").oninput = byId("text").oninput = changed;
byId("source").oninput = byId("target").oninput = () => { byId("languages-note").hidden = true; };
byId("copy").onclick = copy;
byId("show").onclick = showAttention;
byId("file").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop" && server.settings) addFiles(event.dataTransfer.files);
};
onmessage = fitView;

for (; ; await pause(RETRY_MS)) {
  if (document.hidden && server.settings) continue;
  await catchUpWithServer().catch((failure) => server.settings || say(byId("status"), "failed", `${failure.message} Trying again…`));
}
