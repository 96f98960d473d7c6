"""The text handling, around engines whose every answer is known."""

import logging
import random
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from attn_jax.batches.vocabulary import _train
from attn_jax.config.schema import DataConfig, DecodeConfig, TokenizerConfig
from attn_jax.errors import UserError
from attn_jax.text.languages import sentence_ends
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import SOURCE
from attn_jax.translation.sentences.alignment import linked_words
from attn_jax.translation.sentences.doubts import doubts
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.pipeline import Engine, Handling, Hypothesis
from attn_jax.translation.sentences.spans import protected_texts
from tests.helpers import ROOT, write_lines

WORDS = {
    **{"the": "das", "a": "ein", "child": "Kind", "sees": "sieht", "dog": "Hund", "cat": "Katze", "red": "rot"},
    **{"car": "Auto", "runs": "rennt", "and": "und", "tennis": "Tennis", "ball": "Ball", "see": "siehe", "has": "hat"},
}
PLACEHOLDERS = [
    *(
        "%s",
        "%d",
        "%1$s",
        "%(name)s",
        "%.2f",
        "%@",
        "%1",
        "{}",
        "{0}",
        "{name}",
        "{{ user.name }}",
        "${HOME}",
        "%{count}",
    ),
    *(
        "{n, plural, one {# dog} other {# dogs}}",
        "$USER",
        "%PATH%",
        "`ls -l`",
        "@anna",
        "&nbsp;",
        "<code>a <b>b</b></code>",
    ),
    *(
        "https://example.org/a?b=1&c=2#d",
        "www.example.org",
        "example.org/a_(b)",
        "anna.b+c@example.co.uk",
        "/usr/bin/env",
    ),
]
EMOJI = ["😀", "👩‍👩‍👧", "👍🏽", "🇩🇪", "❤️", "3️⃣"]


@pytest.fixture(scope="module")
def tokenizer():
    text = [" ".join([*WORDS, *WORDS.values(), "The A Das Ein Tom Max NASA"])] * 20
    return SentencePieceTokenizer({SOURCE: _train(iter(text), TokenizerConfig(vocab_size=500), (">>de<<", ">>fr<<"))})


class Dictionary:
    """Translates word by word, puts `red` after its noun, and writes "Ding" for a word that it does not know."""

    def __init__(self, tokenizer, copies=True):
        self.tokenizer, self.copies, self.seen = tokenizer, copies, []

    def words(self, ids):
        text = re.sub(r"\b(red) (\w+)", r"\2 \1", self.tokenizer.decode(ids))
        unknown = (lambda word: word) if self.copies else (lambda word: "Ding")
        text = re.sub(r"\w+", lambda word: WORDS.get(word[0].lower()) or unknown(word[0]), text)
        return text[:1].upper() + text[1:]

    def search(self, sources, names):
        self.seen += [
            " ".join([self.tokenizer.pieces[x[0]] * (x[0] in (2, 3)), self.tokenizer.decode(x)]).strip()
            for x in sources
        ]
        return [[Hypothesis(self.tokenizer.encode_one(self.words(ids)), -1.0)] for ids in sources]

    def log_probs(self, sources, targets):
        """A token is unlikely if its word is not in the translation of this source."""
        found = []
        for source, target in zip(sources, targets, strict=True):
            known = set(re.findall(r"\w+|\S", self.words(source).lower()))
            text, ends = (
                self.tokenizer.decode(target),
                (len(self.tokenizer.decode(target[: at + 1])) for at in range(len(target))),
            )
            words = list(re.finditer(r"\w+|\S", text.lower()))
            found.append(
                np.array([-5.0 * any(x.start() < end <= x.end() and x[0] not in known for x in words) for end in ends])
            )
        return found


class Vandal:
    """Writes random bits of its source and of markup, with random scores."""

    def __init__(self, tokenizer, seed):
        self.tokenizer, self.dice = tokenizer, random.Random(seed)

    def search(self, sources, names):
        bits = [
            *PLACEHOLDERS,
            *EMOJI,
            *"<>{}%[]/.-s@&`\\ ",
            "</b>",
            "<i>",
            "<b",
            "Tom",
            "Max",
            "X",
            "7",
            "Hund",
            "字",
            " ",
        ]

        def text(source):
            return "".join(self.dice.choices(bits + self.tokenizer.decode(source).split(), k=self.dice.randint(1, 12)))

        return [[Hypothesis(self.tokenizer.encode_one(text(x)) or [70], -1.0) for _ in range(2)] for x in sources]

    def log_probs(self, sources, targets):
        return [np.array([-self.dice.expovariate(0.3) for _ in target]) for target in targets]


def handled(model, texts, glossary=None, n=1, languages=("en", "de"), **settings):
    engine = Engine(model.tokenizer, 512, model.search, model.log_probs)
    data = DataConfig(source_lang=languages[0], target_lang=languages[1])
    terms = Glossary.of(glossary, *languages) if glossary else None
    found = Handling(engine, data, DecodeConfig(**{"needs_tag": False} | settings), terms)(texts, n, 1)
    return [one.text for best in found for one in best]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "The child sees a dog.  A cat runs!\tThe dog runs.",
            "Das Kind sieht ein Hund.  Ein Katze rennt!\tDas Hund rennt.",
        ),
        (" A dog\r\n\r\n  - a cat\n1. A car ", "Ein Hund\r\n\r\n  - Ein Katze\n1. Ein Auto"),
        ('"A dog runs. A cat runs."', '"Ein Hund rennt. Ein Katze rennt."'),
        ("A DOG SEES {name} AND NASA. A cat runs.", "EIN HUND SIEHT {name} UND NASA. Ein Katze rennt."),
        ("The <b>child</b> sees a <a href='x>y'>dog</a>.", "Das <b>Kind</b> sieht ein <a href='x>y'>Hund</a>."),
        ("A <b>red</b> <i>car</i> runs.", "Ein <i>Auto</i> <b>rot</b> rennt."),
        ("The <b>child sees <i>a red car</i></b>!", "Das <b>Kind sieht <i>ein Auto rot</i></b>!"),
        ("<b>A red car</b>.", "<b>Ein Auto rot</b>."),
        ("<i>A dog runs. The cat</i> runs.", "<i>Ein Hund rennt. Das Katze</i> rennt."),
        ("<p>A dog<br/>a cat</p>", "<p>Ein Hund<br/>Ein Katze</p>"),
        ("{\\an8}The dog 😀😀 sees a cat 👍🏽", "{\\an8}Das Hund 😀😀 sieht ein Katze 👍🏽"),
        ("See [the dog](https://example.org/a).", "Siehe [das Hund](https://example.org/a)."),
        ("A red {thing} sees %d.", "Ein {thing} rot sieht %d."),
        ("The <b>{name}</b> has {width}px.", "Das <b>{name}</b> hat {width}px."),
        ("See https://example.org/a?b=1. A dog runs.", "Siehe https://example.org/a?b=1. Ein Hund rennt."),
        ("The dog sees <host>.", "Das Hund sieht <host>."),
    ],
)
def test_what_is_kept_stands_in_its_place(tokenizer, source, expected):
    assert handled(Dictionary(tokenizer), [source]) == [expected]


def test_a_placeholder_takes_the_place_of_whatever_a_model_wrote_for_it(tokenizer):
    sources = ["{name} sees a dog.", "The child sees a red %s!"]
    assert handled(Dictionary(tokenizer, copies=False), sources) == [
        "{name} sieht ein Hund.",
        "Das Kind sieht ein %s rot!",
    ]


def test_unnumbered_placeholders_keep_their_order_and_numbered_ones_need_not(tokenizer):
    class Backwards(Dictionary):
        def words(self, ids):
            return " ".join(reversed(super().words(ids).split()))

    assert handled(Backwards(tokenizer), ["%s sees %d", "%1$s sees %2$d"]) == ["%s sieht %d", "%2$d sieht %1$s"]


def test_nothing_to_translate_is_copied_and_never_searched(tokenizer):
    lines = ["2024", "---", "3.14", "https://example.org/a?b=1", "00:00:01,000 --> 00:00:02,500 align:start", "WEBVTT"]
    lines += ["😀 👍🏽", "{a}: %s", "$5.00 (12%)", "<b></b>", "2024-05-01T10:00:00Z", "a@example.org", ""]
    assert handled(model := Dictionary(tokenizer, copies=False), lines) == lines
    assert model.seen == []


@pytest.mark.parametrize(
    "text", ["50% off", "a 5%ige Lösung", "it`s Tom`s", "3 < 4 and 5 > 2", "$5", "&quot;Hi&quot;", "z.B. so"]
)
def test_prose_is_not_taken_for_markup(text):
    assert protected_texts(text) == []


def test_an_english_heading_loses_its_capitals_but_names_keep_theirs(tokenizer):
    untouched = ["Tom and Max see Zorblat", "Das Kind und das Auto und ein Hund", "The child Sees a Dog", "A Child"]
    handled(model := Dictionary(tokenizer), ["The Child Sees a Red Car and Tom", *untouched])
    assert model.seen == ["The child sees a red car and Tom", *untouched]
    handled(model := Dictionary(tokenizer), ["The Child Sees a Dog"], languages=("de", "en"))
    assert model.seen == ["The Child Sees a Dog"]


def test_each_part_can_be_turned_off(tokenizer):
    source = "A DOG RUNS. A <b>CAT</b> RUNS."
    for settings, lines, seen in [
        ({}, [source, "42"], ["A dog runs.", "A cat runs."]),
        ({"split_sentences": False, "recase": False}, [source], ["A DOG RUNS. A CAT RUNS."]),
        ({"keep_markup": False}, ["A <b>cat</b>"], ["A <b>cat</b>"]),
        ({"copy_wordless": False}, ["42"], ["42"]),
        ({"plain": True}, [source, "- 42"], [source, "- 42"]),
    ]:
        handled(model := Dictionary(tokenizer), lines, **settings)
        assert model.seen == seen


def random_markup(dice, depth=0):
    """A text, and what must stand in its translation."""
    parts, kept = [], []
    for _ in range(dice.randint(1, 7)):
        kind = dice.random()
        if kind < 0.2 and depth < 3:
            name, (inner, inside) = dice.choice(["b", "i", "em", "span"]), random_markup(dice, depth + 1)
            opening = dice.choice([f"<{name}>", f'<{name} id="x">'])
            parts.append(f"{opening}{inner}</{name}>")
            kept += [opening, f"</{name}>", *inside]
        elif kind < 0.45:
            parts.append(dice.choice(dice.choice([PLACEHOLDERS, EMOJI, ["<br/>", '<img src="a.png"/>']])))
            kept.append(parts[-1])
        else:
            parts.append(
                dice.choice([*WORDS, "The", "42", "字", "DOG"]) + dice.choice(["", "", "", ".", ",", "!", "\n"])
            )
    return " ".join(parts), kept


def assert_guarantees(source, kept, translation):
    """Counted by plain string search and by an XML parser, not by our own patterns."""
    for text in set(kept):
        assert translation.count(text) == source.count(text), (source, translation)
    tags = re.findall(r"</?(?:b|i|em|span|code)\b[^<>]*>", translation)
    if any("<" in text for text in kept):
        ElementTree.fromstring(f"<all>{''.join(tags)}</all>")


@pytest.mark.parametrize("seed", range(8))
def test_the_guarantees_hold_whatever_a_model_writes(tokenizer, seed):
    dice = random.Random(seed)
    cases = [random_markup(dice) for _ in range(60)]
    settings = {"split_above": dice.choice([6, 200]), "split_sentences": seed % 2 == 0, "warn": False}
    languages = dice.choice([("en", "de"), ("en", "zh")])
    found = handled(Vandal(tokenizer, seed), [text for text, _ in cases], {"cat": "Mieze"}, 2, languages, **settings)
    for index, translation in enumerate(found):
        source, kept = cases[index // 2]
        assert_guarantees(source, kept, translation)
        assert translation.lower().count("mieze") == len(re.findall(r"\bcat\b", source))
        assert translation.count("\n") == source.strip().count("\n")


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_guarantees_hold_with_a_barely_trained_model(finished_run, is_imported):
    import attn_jax

    dice = random.Random(0)
    cases = [random_markup(dice) for _ in range(25)]
    translator = attn_jax.load(ROOT / "tests/released/imported" if is_imported else finished_run)
    found = translator.translate([text for text, _ in cases], glossary={"cat": "Mieze"})
    for (source, kept), translation in zip(cases, found, strict=True):
        assert_guarantees(source, kept, translation)
        assert translation.lower().count("mieze") == len(re.findall(r"\bcat\b", source))


@pytest.mark.parametrize("seed", range(10))
def test_cutting_loses_nothing_and_keeps_to_the_limit(tokenizer, seed):
    dice, model = random.Random(seed), Dictionary(tokenizer)
    text = "".join(dice.choices(["Zo", " zog", ". ", "? ", " Mr. ", "x" * 30, " ", ",", "42"], k=dice.randint(1, 200)))
    [found] = handled(model, [text], split_above=(limit := dice.randint(4, 30)))
    assert all(len(ids) <= limit for ids in tokenizer.encode(model.seen))
    assert found.replace(" ", "").lower() == text.replace(" ", "").lower()


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Smith met J. Doe, e.g. at noon. ", '"Why?" he asked. ', "Nobody knew!"]),
        ("en", ["It costs 3.50 a day. ", "really?  ", '"Go now. ', 'Run." ', "Yahoo!Mail is up."]),
        ("de", ["Am 3. Mai kam er z. B. heim. ", "„Gut so.“ ", "Ja."]),
        ("zh", ["他说：“你好。”", "“我们走吧！”", "好"]),
        ("hin", ["यह एक है। ", "यह दो है।"]),
    ],
)
def test_sentence_ends_are_found_in_any_script(language, sentences):
    assert sentence_ends("".join(sentences), language) == np.cumsum(list(map(len, sentences)))[:-1].tolist()


def test_the_space_between_sentences_follows_the_target_script(tokenizer):
    assert handled(Dictionary(tokenizer), ["A dog. A cat."], languages=("en", "ja")) == ["Ein Hund.Ein Katze."]
    assert handled(Dictionary(tokenizer), ["你好。好"], languages=("zh", "en")) == ["你好。 好"]


def test_a_glossary_is_followed(tokenizer):
    terms = {
        "dog": "Wauwau",
        "tennis ball": "Filzkugel",
        "ball": "Kugel",
        "Car": "Wagen",
        "the": "jenes",
        "cat": "Katze",
    }
    sources = ["The DOG sees a <b>tennis ball</b>.", "A ball, a car, a Car and a cat.", "{dog} dogs"]
    expected = [
        "Jenes Wauwau sieht ein <b>Filzkugel</b>.",
        "Ein Kugel, ein Auto, ein Wagen und ein Katze.",
        "{dog} dogs",
    ]
    assert handled(Dictionary(tokenizer), sources[::2], terms) == expected[::2]
    assert Counter(re.findall(r"\w+", handled(Dictionary(tokenizer), sources[1:2], terms)[0]))["Wagen"] == 1


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", ["dog\tWauwau"]),
        ("a.csv", ["\ufeffDeutsch;Englisch\r", "Wauwau;dog\r"]),
        ("a.jsonl", ['{"en": "dog", "de": "Wauwau"}']),
    ],
)
def test_a_glossary_is_read_from_any_table(tokenizer, tmp_path, name, lines):
    assert handled(Dictionary(tokenizer), ["A dog."], write_lines(tmp_path / name, lines)) == ["Ein Wauwau."]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["dog\tHund", "cat\tKatze", "dog\tRüde"], "line 3: 'dog' is 'Rüde', but was 'Hund'"),
        (["dog\tHund", "cat\t"], "line 2: a term has an empty side"),
        (["dog"], "has one column"),
        ([], "has no terms"),
    ],
)
def test_a_bad_glossary_is_refused_by_its_line(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        Glossary.of(write_lines(tmp_path / "terms.tsv", lines), "en", "de")


def test_every_sentence_gets_its_lines_tag_or_that_of_the_target_language(tokenizer):
    lines, model = [">>fr<< A dog. A cat.", "A car.", "12", ">>de<< 12"], Dictionary(tokenizer)
    assert handled(model, lines, needs_tag=True)[2:] == ["12", "12"]
    assert model.seen == [">>fr<< A dog.", ">>fr<< A cat.", ">>de<< A car."]
    with pytest.raises(
        UserError, match=r"line 2 has no language tag\. Start it with one of this model's: >>de<< >>fr<<"
    ):
        handled(model, lines, languages=("en", "sv"), needs_tag=True)
    with pytest.raises(UserError, match="line 1 has the unknown tag '>>sv<<'"):
        handled(model, [">>sv<< A dog."])


def test_a_model_that_may_not_need_its_tags_gets_none_added(tokenizer, caplog):
    handled(model := Dictionary(tokenizer), [">>fr<< A dog.", "A car."], needs_tag=None)
    assert model.seen == [">>fr<< A dog.", "A car."]
    assert caplog.messages == ["line 2 has no language tag. Start each line with one of this model's: >>de<< >>fr<<"]


def test_warnings_name_their_line_and_can_be_turned_off(tokenizer, caplog):
    lines = ["A dog.", "The child has 42.", "A one two three four dog."]
    handled(Dictionary(tokenizer, copies=False), lines, warn=False)
    handled(Dictionary(tokenizer, copies=False), lines)
    assert [(x.levelno, x.getMessage()) for x in caplog.records] == [
        (logging.WARNING, "line 2: a number changed: the translation lacks 42"),
        (logging.WARNING, "line 3: the translation repeats itself: 'ding'"),
    ]


@pytest.mark.parametrize(
    ("source", "translation", "count"),
    [
        ("1,500.5 on 05/12/2020", "1 500,5 am 12.05.2020", 0),
        ("42", "٤٢", 0),
        ("1234", "1243", 1),
        ("no, no, no, no, no", "nein, nein, nein, nein, nein", 0),
        ("a man", "ein Mann in einem blauen Hemd ein Mann in einem blauen Hemd", 1),
        ("1000000000000000", "1000000000000000", 0),
    ],
)
def test_only_real_changes_are_doubted(source, translation, count):
    assert len(list(doubts(source, translation))) == count


def test_a_noun_gets_the_link_though_its_article_loses_more(tokenizer):
    article, noun = tokenizer.encode(["ein", "Hund"])
    log_probs = np.zeros((3, len(article + noun)))  # given "a dog", "dog" and "a"
    log_probs[2, [0, len(article)]] = -2.5, -1.5
    assert [word.source for word in linked_words(article + noun, log_probs, tokenizer)] == [None, 1]
