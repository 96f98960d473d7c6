"""The object that turns text into text, with the rules for sentences around a model."""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from attn_jax.batches.token_store import TokenPairs
from attn_jax.config.loading import override, with_decoding
from attn_jax.config.schema import Config, TaskConfig
from attn_jax.config.templates import BARE_PROMPT, parse_prompt
from attn_jax.core.arguments import as_texts, check_one_for_each, token_ids
from attn_jax.core.decoding.config import length_penalty
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError, explaining_lack_of_memory
from attn_jax.files.paths import Name
from attn_jax.text.archives import File, one_file
from attn_jax.text.directions import described, offered, set_to_task, with_direction
from attn_jax.text.languages import Role, shortest_code
from attn_jax.text.tokenizer import Tokenizer, framed_for
from attn_jax.text.writing import check_outputs, write_chunks, write_lines
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.review import Review
from attn_jax.translation.documents.translating import Work, chosen_kind, scored_lines
from attn_jax.translation.engines.ctranslate2_engine import unmatched_setting
from attn_jax.translation.engines.engine import Engine, Ids, encode_pairs
from attn_jax.translation.prompts.answering import Choices, answer_file, answer_values
from attn_jax.translation.prompts.tasks import with_named_task, with_prompt
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.lost_letters import lacking_letters
from attn_jax.translation.sentences.pipeline import Handling, OnDoubt, Translation
from attn_jax.translation.sentences.tasks import longest_sentence, prompt_limit_of

if TYPE_CHECKING:
    from attn_jax.core.model.transformer import Params, Transformer
    from attn_jax.core.seq2seq import Seq2Seq

log = logging.getLogger(__name__)

MAX_N_BEST = 256
CHANGEABLE = ("decode.", "runtime.", "model.custom")

Terms = Mapping[str, str] | Name | Glossary | None


class PairScore(NamedTuple):
    score: float  # log-probability / length penalty, as in a search
    log_probability: float  # in nats
    tokens: int  # of the target, EOS included


class States(NamedTuple):
    """A text's tokens and `Seq2Seq.states`, as [1 + layers, tokens, d_model]. A decoder's predicts its own token."""

    source_tokens: list[str]
    encoder: np.ndarray
    target_tokens: list[str] | None = None
    decoder: np.ndarray | None = None


class Translator:
    """Translates texts and files with a `Seq2Seq`, or with a list of them as an ensemble. `load` makes one too.

        translator = attn_jax.Translator(seq2seq, "decode.beam_size=8")
        translator.translate("The child sees a dog.", beam_size=1)

    `overrides` are `decode.*` and `runtime.*` settings. Each method also takes `source_lang`, `target_lang` and
    `decode.*` settings for that call alone. `paths` are the models' folders, in which their test sets are looked for.
    """

    def __init__(self, seq2seq: "Seq2Seq | Sequence[Seq2Seq]", *overrides: str, paths: Sequence[Name] = ()) -> None:
        from attn_jax.core.seq2seq import Seq2Seq  # these need JAX, which CTranslate2 runs without
        from attn_jax.storage.saved_model import check_fits, with_settings
        from attn_jax.translation.engines.jax_engine import JaxEngine

        members: Any = seq2seq if isinstance(seq2seq, list | tuple) else [seq2seq]
        if not (members and all(isinstance(member, Seq2Seq) for member in members)):
            raise UserError(f"Translator takes a Seq2Seq, but got {seq2seq!r:.60}. To open a model, use attn_jax.load.")
        for number, member in enumerate(members):
            check_fits(member)
            if member.tokenizer.fingerprint != members[0].tokenizer.fingerprint:
                name = paths[number] if paths else f"model {number + 1}"
                raise UserError(f"{name} has another vocabulary. Train an ensemble with one tokenizer.model.")
        config = override(with_settings(members[0], members[0].config).config, overrides, allowed=CHANGEABLE)
        with explaining_lack_of_memory("Choose a smaller model, or use the CPU with JAX_PLATFORMS=cpu."):
            self._attach(JaxEngine(members, config), overrides, paths)

    @classmethod
    def with_engine(cls, engine: Engine, overrides: Sequence[str] = (), paths: Sequence[Name] = ()) -> "Translator":
        translator = cls.__new__(cls)
        translator._attach(engine, overrides, paths)
        return translator

    def _attach(self, engine: Engine, overrides: Sequence[str], paths: Sequence[Name]) -> None:
        self.engine, self.config, self.origin, self.runtime = engine, engine.config, engine.origin, engine.runtime
        self.tokenizer, self._overrides = framed_for(engine.tokenizer, engine.config), overrides
        self.paths, self.name = paths, _short_name(paths[0]) if paths else ""
        self.is_chosen = False  # whether the user has picked one of its tasks or directions

    def towards(self, source_lang: str | None = None, target_lang: str | None = None) -> "Translator":
        """Returns a translator with the same weights, set to another of their directions."""
        if not (source_lang or target_lang):
            return self
        config = self.config
        if config.data.prompt:  # a model of several tasks goes back to translating
            config = set_to_task(config, next((task for task in config.data.tasks or () if not task.prompt), None))
        return self.with_config(with_direction(config, self.tokenizer, source_lang, target_lang))

    def for_task(self, task: str | TaskConfig | None = None, *, prompt: str | None = None) -> "Translator":
        """Returns a translator with the same weights, set to one of their tasks by its name, or to another template.

        A fine-tune's tasks are in `config.data.tasks`. A published model has those of its config.json, each with its
        own prefix and search, such as T5's "summarization".
        """
        if not task and prompt is None:
            return self
        config = with_named_task(self.config, self.tokenizer, task) if task else self.config
        return self.with_config(config if prompt is None else with_prompt(config, prompt))

    def with_config(self, config: Config) -> "Translator":
        """Returns a translator with the same weights, and the task and the search of `config`."""
        turned = copy.copy(self)
        turned.config, turned.is_chosen = override(config, self._overrides, allowed=CHANGEABLE), True
        turned.tokenizer = framed_for(self.tokenizer, turned.config)
        return turned

    @property
    def seq2seq(self) -> "Seq2Seq":
        """The model as a value, in this translator's direction and precision. Of an ensemble, it is the first."""
        first = self.engine.in_jax("the weights").members[0]
        from attn_jax.storage.saved_model import make_seq2seq

        return make_seq2seq(self.config, self.tokenizer, first.model, first.params, self.origin)

    @property
    def model(self) -> "Transformer":
        return self.seq2seq.model

    @property
    def params(self) -> "Params":
        return self.seq2seq.params

    @overload
    def translate(self, texts: str, *, glossary: Terms = None, **settings: Any) -> str: ...
    @overload
    def translate(self, texts: Iterable[str], *, glossary: Terms = None, **settings: Any) -> list[str]: ...
    def translate(self, texts: str | Iterable[str], *, glossary: Terms = None, **settings: Any) -> str | list[str]:
        """Translates each text, in order. Blank stays blank. A bare string is one text, and gives a string.

        A text may hold several sentences, line breaks, placeholders and tags. `glossary` is a dict of source terms and
        their target terms, or the path of a table of them.
        """
        lines = [best.text for best, *_ in self.n_best(texts, 1, glossary=glossary, **settings)]
        return lines[0] if isinstance(texts, str) else lines

    @overload
    def generate(self, inputs: str | Mapping[str, Any], **options: Any) -> str: ...
    @overload
    def generate(self, inputs: Iterable[str] | Iterable[Mapping[str, Any]], **options: Any) -> list[str]: ...
    def generate(self, inputs: Any, *, prompt: str | None = None, task: str | None = None, **settings: Any) -> Any:
        """Answers each whole text, or each record through a template, in order. A bare text or record gives a string.

            bart.generate(article)
            t5.generate([{"title": "...", "abstract": "..."}], prompt="summarize: {title}. {abstract}", beam_size=4)

        Without a `prompt` or a `task`, a fine-tune takes its own template. What is too long is truncated.
        """
        is_one = isinstance(inputs, str | Mapping)
        answers = answer_values([inputs] if is_one else inputs, self._choices(prompt, task, settings))
        return answers[0] if is_one else answers

    def generate_file(
        self,
        source: Name | IO[bytes],
        output: Name | None,
        *,
        prompt: str | None = None,
        task: str | None = None,
        format: str | None = None,
        encoding: str | None = None,
        report: Name | None = None,
        **settings: Any,
    ) -> None:
        """Does what `attn-jax generate` does: each record of a table gains "output", and any other file is one text."""
        choices = self._choices(prompt, task, settings)
        self.for_task(task, prompt=prompt)._log_what_runs()
        answer_file(source, output, choices, format=format, encoding=encoding, report=report)

    def _choices(self, prompt: str | None, task: str | None, settings: dict[str, Any]) -> Choices:
        """Lists the templates that may apply, each with the function that answers its prompts."""
        chosen = self.towards(settings.pop("source_lang", None), settings.pop("target_lang", None))
        chosen = chosen.for_task(task, prompt=prompt)
        tasks = [] if chosen.is_chosen else [x for x in self.config.data.tasks or () if x.prompt]
        models = {x.name: self.for_task(x) for x in tasks} or {"": chosen}
        return {
            name: (parse_prompt(model.config.data.prompt or BARE_PROMPT), partial(model.n_best, n=1, **settings))
            for name, model in models.items()
        }

    def n_best(
        self,
        texts: str | Iterable[str],
        n: int,
        *,
        first_line: int | None = 1,
        glossary: Terms = None,
        on_doubt: OnDoubt | None = None,
        **settings: Any,
    ) -> list[list[Translation]]:
        """Returns the `n` best translations of each text, best first. A narrower beam is widened to `n`.

        Under `decode.sample` they are `n` draws, which follow from `decode.seed` and the text's number. Texts are
        numbered from `first_line`; None also turns off the warnings about them. `on_doubt(number, reason)` is called
        in place of each warning.
        """
        if not 1 <= n <= MAX_N_BEST:
            raise UserError(f"the n-best size should be from 1 to {MAX_N_BEST}, but is {n}.")
        texts, (tokenizer, config) = as_texts(texts, "texts"), self._for_one_call(settings)
        terms, decode = Glossary.of(glossary, config.data.source_lang, config.data.target_lang), config.decode
        width = "the n-best size" if n > decode.beam_size and not decode.sample else "decode.beam_size"
        with explaining_lack_of_memory(f"Lower decode.batch_tokens or {width}."):
            handling = Handling(self.engine, tokenizer, config, n, terms)
            return handling(texts, first_line or 1, on_doubt or (_warn if first_line else lambda *_: None))

    def pass_at(self, text: str, cursor: int = 0) -> tuple[list[int], list[int], list[tuple[str, str]]] | None:
        """Returns the ids that the model reads and writes in `translate`, for the sentence at this character.

        The third item pairs each stand-in that the model reads with the text that it stands for.
        """
        return Handling(self.engine, *self._for_one_call({}), 1, None).pass_at(text, cursor)

    def score(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        *,
        name: str = "the pairs",
        first_line: int = 1,
        **settings: Any,
    ) -> list[PairScore]:
        """Scores each target, given its source. An error calls the pairs `name`, and counts from `first_line`."""
        sources, targets = as_texts(sources, "sources"), as_texts(targets, "targets")
        check_one_for_each(sources, targets)
        tokenizer, config = self._for_one_call(settings)
        limit = prompt_limit_of(config, self.engine.positions)
        pairs = encode_pairs(sources, targets, tokenizer, self.engine.positions, name, first_line, limit)
        with explaining_lack_of_memory("Lower decode.batch_tokens."):
            totals, _, lengths = self.engine.likelihoods(pairs, config.decode.batch_tokens)
        scores = totals / length_penalty(lengths, config.decode.alpha, config.decode.length_penalty)
        return list(map(PairScore, scores.tolist(), totals.tolist(), lengths.tolist()))

    def embed(self, texts: str | Iterable[str]) -> np.ndarray:
        """Returns the mean of the encoder's output for each text, as [texts, d_model]. A bare string gives a vector.

        The encoder reads what it would to translate, with the model's prefix if it has one, and EOS.
        """
        found = self.engine.in_jax("embed").embed(self.token_ids(texts, "source"))
        vectors = np.array(found, np.float32).reshape(len(found), self.config.model.d_model)
        return vectors[0] if isinstance(texts, str) else vectors

    def states(self, sources: str | Iterable[str], targets: str | Iterable[str] | None = None) -> list[States]:
        """Returns each source's tokens and every encoder layer's output. With `targets`, it adds the decoder's."""
        sides = {"encoder": self.token_ids(sources, "source")}
        if targets is not None:
            sides["decoder"] = self.token_ids(targets, "target")
            check_one_for_each(*sides.values())
        found = []
        for row, stacks in enumerate(self.engine.in_jax("states").states(sides["encoder"], sides.get("decoder"))):
            parts: list[Any] = []
            for stack, side in sides.items():
                parts += self.tokenizer.piece_names(side[row]), stacks[stack][:, : len(side[row])].copy()
            found.append(States(*parts))
        return found

    def token_ids(self, texts: str | Iterable[str], role: Role) -> list[Ids]:
        """Returns each text's ids with EOS, as the bare model takes them. It refuses a text that is too long."""
        return token_ids(self.tokenizer, texts, role, self.engine.positions)

    def translate_file(
        self,
        source: Name | IO[bytes],
        output: Name | None,
        *,
        n_best: int | None = None,
        encoding: str | None = None,
        glossary: Terms = None,
        format: str | None = None,
        column: str | int | None = None,
        report: Name | None = None,
    ) -> None:
        """Does what `attn-jax translate` does: it writes the same kind of file, by default to standard output.

        The name of `source` tells its kind, unless `format` does. `column` is that of a table. `report` gets a line of
        JSON for each unit that a person should look at, or that was kept on purpose.
        """
        data, n = self.config.data, 1 if n_best is None else n_best
        terms = Glossary.of(glossary, data.source_lang, data.target_lang, encoding)
        file = one_file(source) if isinstance(source, str | os.PathLike) else source
        inputs = [file.path] if isinstance(file, File) else []
        check_outputs([output, report], [*inputs, Path(glossary) if isinstance(glossary, str | os.PathLike) else None])
        kind = chosen_kind(file, format, is_plain=self.config.decode.plain, is_numbered=n_best is not None)
        self.n_best([], n)  # refuses a wrong size before anyone types
        self._log_what_runs()
        if data.is_translation is False and (directions := offered(self.config, self.tokenizer)):
            log.info("with no --target-lang, each line is a prompt. %s", described(directions))
        if data.is_translation is False and self.tokenizer.originals:
            log.info("to make one prompt of a whole text, or of each record of a table, use `attn-jax generate`")

        name = str(file) if inputs else "standard input"
        job = Job(name, data.source_lang, data.target_lang, None if column is None else str(column))
        work = Work(partial(self.n_best, n=n, glossary=terms), Review(is_kept=report is not None))
        if kind == "lines":
            work.by_lines(file, output, job, encoding, is_numbered=bool(n_best))
        else:
            work.whole(file, output, job, encoding, kind)
        if report is not None:
            write_lines([json.dumps(entry, ensure_ascii=False) for entry in work.review.entries], report)
        log.info("%s%s", work.review, f", in {report}" if report else "")

    def score_file(
        self, source: Name, target: Name | None, output: Name | None, *, encoding: str | None = None
    ) -> None:
        """Does what `attn-jax rescore` does. Without a `target`, `source` has both sides."""
        files, data = [one_file(path) for path in (source, target) if path], self.config.data
        check_outputs([output], [file.path for file in files])
        request = Request((Side("source", data.source_lang), Side("target", data.target_lang)), encoding)
        write_chunks(scored_lines(self.score, files, request), output)

    def warm_up(self, **settings: Any) -> None:
        """Compiles all that `translate` can need under these settings, so that no later call of it has to."""
        tokenizer, config = self._for_one_call(settings)
        decode, added = config.decode, bool(tokenizer.tags) + len(tokenizer.needed_frame().source)
        longest = longest_sentence(config, self.engine.positions) + added
        with explaining_lack_of_memory("Lower decode.batch_tokens or decode.beam_size."):
            self.engine.warm_up(decode, min(longest, self.engine.positions - 1), tokenizer.forced_ids())
        if not decode.plain and lacking_letters(tokenizer, shortest_code(config.data.target_lang or "")):
            for length in {min(2**power, self.engine.positions) - 1 for power in range((2 * longest).bit_length() + 1)}:
                self.engine.likelihoods(TokenPairs.of([[0]], [[0] * length]))
        tag = next(iter(self.tokenizer.tags), "")
        text = "A" if decode.plain else "A first sentence. And a <b>second</b> one."
        self.n_best(f"{tag} {text}", 1, first_line=None, **settings)

    def _log_what_runs(self) -> None:
        runtime_config = self.config.runtime
        may_use_jax = runtime_config.engine == "auto" and runtime_config.precision != "int8"
        setting = unmatched_setting(self.config.decode) if may_use_jax else ""
        runtime = self.engine.in_jax(setting).runtime if setting else self.runtime
        log.info("%s%s", runtime, f"; in JAX, as CTranslate2 cannot do {setting}" if setting else "")
        log.info("using %s", self.origin)

    def _for_one_call(self, settings: dict[str, Any]) -> tuple[Tokenizer, Config]:
        if "plain_eval" in settings:
            raise UserError("plain_eval is for evaluate. For the bare model here, pass plain=True.")
        decoding = {name: value for name, value in settings.items() if name not in ("source_lang", "target_lang")}
        config = with_decoding(self.towards(settings.get("source_lang"), settings.get("target_lang")).config, decoding)
        if config.decode.min_length == 0 and not config.decode.plain:  # only the bare model may say nothing
            config = dataclasses.replace(config, decode=dataclasses.replace(config.decode, min_length=None))
        return framed_for(self.tokenizer, config), config


def _warn(number: int, reason: str) -> None:
    log.warning("line %d: %s", number, reason)


def _short_name(path: Name) -> str:
    """Names a model without its place on the disk, since pages that users share show the name."""
    *_, parent, name = "", *Path(os.path.abspath(path)).parts  # noqa: PTH100
    return parent if name == "model" and parent != os.sep else name
