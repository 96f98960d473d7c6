// Cuts a text into the parts that are sent to the server. No sentence is cut, even one that runs over a line break.

export const CHARACTERS_AT_ONCE = 1500;
// A full stop counts only after five letters, so that "Mr.", "Prof." and "e.g." end nothing.
const SENTENCE_END = /(?:(?:\p{L}\p{Ll}{4}(?<!approx|Messrs)\.|[!?])["'”’»)]?|[。！？।])$/u;
const SENTENCE_START = /^["'“‘„«¿¡(]?[\p{Lu}\p{Lo}]/u;

// Returns the start and the text of each run of lines that are not blank.
// A long run is also cut between any two lines of which one surely ends a sentence and the next starts one.
export function paragraphs(text) {
  const runs = [];
  let start = 0;
  for (const line of text.split("\n")) {
    if (line.trim()) {
      const last = runs.at(-1)?.at(-1);
      if (!last || last.start + last.text.length + 1 < start) runs.push([]);
      runs.at(-1).push({ start, text: line });
    }
    start += line.length + 1;
  }
  return runs.flatMap((lines) => {
    const isLong = lines.at(-1).start + lines.at(-1).text.length - lines[0].start > CHARACTERS_AT_ONCE, parts = [];
    lines.forEach((line, at) => {
      if (at === 0 || (isLong && isBetweenSentences(lines[at - 1].text, line.text))) parts.push({ ...line });
      else parts.at(-1).text += `\n${line.text}`;
    });
    return parts;
  });
}

const isBetweenSentences = (line, next) => SENTENCE_END.test(line.trimEnd().slice(-20)) && SENTENCE_START.test(next.trimStart());
