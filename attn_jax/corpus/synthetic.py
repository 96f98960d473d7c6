"""English-German sentences from a small grammar, for a demo that needs no files.

Word for word will not do. German names units before tens, sends the verb to the end of a subordinate clause and
the participle to the end of a main one, puts time before the object, and inverts after a leading clause:

    If the teacher has sold forty-two books today, the child sees a dog.
    Wenn der Lehrer heute zweiundvierzig Bücher verkauft hat, sieht das Kind einen Hund.
"""

import functools
import random
from typing import NamedTuple

LANGUAGES = ("en", "de")
_SPLITS = {"test": slice(0, 300), "valid": slice(300, 500), "train": slice(500, 30_500)}


def _table(text: str) -> list[list[str]]:
    return [entry.split() for entry in text.split(",")]


_SUBJECTS = _table(
    "teacher der Lehrer, baker der Bäcker, doctor der Arzt, farmer der Bauer, woman die Frau, queen die Königin,"
    "sister die Schwester, aunt die Tante, child das Kind, girl das Mädchen"
)
# English singular and plural, the ending of German's accusative article, German singular and plural
_OBJECTS = _table(
    "dog dogs en Hund Hunde, table tables en Tisch Tische, key keys en Schlüssel Schlüssel, cat cats e Katze Katzen,"
    "flower flowers e Blume Blumen, lamp lamps e Lampe Lampen, book books - Buch Bücher, horse horses - Pferd Pferde,"
    "house houses - Haus Häuser, car cars - Auto Autos"
)
_ADJECTIVES = _table("small klein, big groß, red rot, green grün, new neu, beautiful schön")
# Present, participle and infinitive, in English and then in German
_VERBS = _table(
    "sees seen see sieht gesehen sehen, buys bought buy kauft gekauft kaufen, finds found find findet gefunden finden,"
    "sells sold sell verkauft verkauft verkaufen, paints painted paint malt gemalt malen,"
    "hides hidden hide versteckt versteckt verstecken, loses lost lose verliert verloren verlieren"
)
_MODALS = _table("can kann, must muss, will wird")
_TIMES = _table("today heute, now jetzt, again wieder")
_CONJUNCTIONS = _table("because weil, if wenn, although obwohl, while während")
_UNITS = _table("two zwei, three drei, four vier, five fünf, six sechs, seven sieben, eight acht, nine neun")
_TENS = _table(
    "twenty zwanzig, thirty dreißig, forty vierzig, fifty fünfzig, sixty sechzig, seventy siebzig, eighty achtzig,"
    "ninety neunzig"
)


class _Clause(NamedTuple):
    english: str
    # The German in the parts that move: the finite verb stands second, first or last.
    subject: str
    verb: str
    rest: str


def sentences(split: str, language: str) -> list[str]:
    """Returns one side of "train", "valid" or "test". No sentence occurs twice, within a split or across them."""
    return [pair[LANGUAGES.index(language)] for pair in _all_pairs()[_SPLITS[split]]]


@functools.cache
def _all_pairs() -> list[tuple[str, str]]:
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < _SPLITS["train"].stop:
        english, german = (f"{text[0].upper()}{text[1:]}." for text in _sentence(rng))
        pairs[english] = german
    return list(pairs.items())


def _sentence(rng: random.Random) -> tuple[str, str]:
    main, other = _clause(rng), _clause(rng)
    conjunction, konjunktion = rng.choice(_CONJUNCTIONS)
    subordinate = f"{konjunktion} {other.subject} {other.rest} {other.verb}"
    alone = f"{main.subject} {main.verb} {main.rest}"
    return rng.choice(
        [
            (main.english, alone),
            (f"{main.english} {conjunction} {other.english}", f"{alone}, {subordinate}"),
            (
                f"{conjunction} {other.english}, {main.english}",
                f"{subordinate}, {main.verb} {main.subject} {main.rest}",
            ),
        ]
    )


def _clause(rng: random.Random) -> _Clause:
    person, artikel, nomen = rng.choice(_SUBJECTS)
    thing, rest = _object(rng)
    if rng.random() < 0.3:
        time, zeit = rng.choice(_TIMES)
        thing, rest = f"{thing} {time}", f"{zeit} {rest}"
    sees, seen, see, sieht, gesehen, sehen = rng.choice(_VERBS)
    can, kann = rng.choice(_MODALS)
    verbs, finite, rest = rng.choice(
        [(sees, sieht, rest), (f"has {seen}", "hat", f"{rest} {gesehen}"), (f"{can} {see}", kann, f"{rest} {sehen}")]
    )
    return _Clause(f"the {person} {verbs} {thing}", f"{artikel} {nomen}", finite, rest)


def _object(rng: random.Random) -> tuple[str, str]:
    dog, dogs, ending, hund, hunde = rng.choice(_OBJECTS)
    if rng.random() < 0.5:
        (unit, einer), (ten, zehner) = rng.choice(_UNITS), rng.choice(_TENS)
        number, zahl = rng.choice([(unit, einer), (ten, zehner), *2 * [(f"{ten}-{unit}", f"{einer}und{zehner}")]])
        return f"{number} {dogs}", f"{zahl} {hunde}"
    article, inflection = ("ein", "es") if ending == "-" else (f"ein{ending}", ending)
    if rng.random() < 0.5:
        small, klein = rng.choice(_ADJECTIVES)
        return f"a {small} {dog}", f"{article} {klein}{inflection} {hund}"
    return f"a {dog}", f"{article} {hund}"
