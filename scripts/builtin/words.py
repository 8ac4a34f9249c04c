"""Word lists, and the random choices that the corpus is made of."""

import random
import re
import string

COMMON = """
a about after all also an and answer any app are as at be because been before best between big book
build but by can car cat change class code come could create data database day debug describe did
difference do does dog each email error explain fast find first fix for from function game get give
go good had has have he help her here history how I if implement in into is it its joke just know
last learn life like line list little long look make many me mean more most much music my need new
no not now of on one only or other our out over page people plan please poem program project
question really recipe right say script see server she should show so some song story string
summarize system take tell text than that the their them then there these they thing think this time
to today translate two up us use user very want was way we web well were what when where which who
why will with work world would write year you your
""".split()

NOUNS = """
acorn amber apple arrow badge bean bell berry bird boat brick brook cabin cake camel candle cedar
chalk cloud coral crane crow daisy deer drum dune eagle elm fern field flame fox frog garden glass
goat grape harbor hawk hill honey iron ivy jade kite lake lamp leaf lemon lily lion maple marsh mint
moon moss oak ocean olive otter owl pearl pine plum pond quill reed river robin rose sage sand seal
shell silk star stone swan tide tiger tulip vine wave whale willow wolf
""".split()

VERBS = "get calc check compute find make my do run quick fast simple solve is to".split()
CITIES = (
    """
Paris London Tokyo Berlin Madrid Rome Oslo Lisbon Sydney Toronto Cairo Boston Seattle Chicago
""".split()
    + ["New York", "San Francisco"]
)


def choose(rng: random.Random, options: list[str]) -> str:
    """Earlier options are likelier, so that greedy decoding never meets a tie."""
    return rng.choices(options, [0.7**i for i in range(len(options))])[0]


def expand(rng: random.Random, pattern: str, **slots: str) -> str:
    """Picks one side of each `[a|b]`, innermost first, and then fills in each `$slot`."""
    replaced = 1
    while replaced:
        pattern, replaced = re.subn(
            r"\[([^][]*)\]", lambda match: choose(rng, match[1].split("|")), pattern
        )
    return string.Template(pattern).substitute(slots)


def plainest(pattern: str, **slots: str) -> str:
    """Like `expand`, but takes the first side of each choice, which must not be nested."""
    return string.Template(re.sub(r"\[([^]|]*)[^]]*\]", r"\1", pattern)).substitute(slots)


def made_up_word(rng: random.Random) -> str:
    if rng.random() < 0.3:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 5)))
    syllables = range(rng.randint(1, 3))
    return "".join(rng.choice("bcdfghklmnprstvwz") + rng.choice("aeiou") for _ in syllables)


def identifier_word(rng: random.Random) -> str:
    return made_up_word(rng) if rng.random() < 0.2 else rng.choice(NOUNS + COMMON).lower()


def babble(rng: random.Random, words: int) -> str:
    """Stands in for all the text that the model need not understand."""

    def word() -> str:
        roll = rng.random()
        if roll < 0.7:
            return rng.choice(COMMON)
        if roll < 0.8:
            return rng.choice(NOUNS + COMMON).capitalize() + rng.choice(["", ".", ",", ".\n"])
        if roll < 0.94:
            return made_up_word(rng)
        if roll < 0.98:
            return "".join(rng.choices(string.printable[:95], k=rng.randint(1, 4)))
        return chr(rng.choice([rng.randint(0xC0, 0x44F), rng.randint(0x4E00, 0x9FFF)]))

    return " ".join(word() for _ in range(words))
