"""The three steps by which the official VQA scorer compares answers."""

import re

MARKS = ';/[]"{}()=+\\_-><@`,?!'
DIGIT_COMMA_DIGIT = re.compile(r"[0-9],[0-9]")
STRAY_PERIOD = re.compile(r"\.(?![0-9])")
PERIODS_DELETED = 32  # the official scorer passes re.UNICODE, which is 32, as the count

NUMBERS = "zero one two three four five six seven eight nine ten"
ARTICLES = {"a", "an", "the"}
CONTRACTIONS = """
'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't
hadn't've hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am
might've mightn't mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've
should've shouldn't shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've
someone'll someone's something'd something'd've something'll that's there'd there'd've there're
there's they'd they'd've they'll they're they've wasn't we'd've we've weren't what'll what're what's
what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're you've
"""
REPLACEMENTS = {
    **{word: str(value) for value, word in enumerate(NUMBERS.split())},
    "none": "0",
    **{
        word[:i] + word[i + 1 :]: word
        for word in CONTRACTIONS.split()
        for i, letter in enumerate(word)
        if letter == "'"
    },
    "somebody'd": "somebodyd",  # the official table has this one backwards
}


def trim(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


def punctuation(text: str) -> str:
    result = text
    for mark in set(text).intersection(MARKS):
        delete = f"{mark} " in text or f" {mark}" in text or DIGIT_COMMA_DIGIT.search(text)
        result = result.replace(mark, "" if delete else " ")
    return STRAY_PERIOD.sub("", result, count=PERIODS_DELETED)


def words(text: str) -> str:
    return " ".join(REPLACEMENTS.get(w, w) for w in text.lower().split() if w not in ARTICLES)


def normalize(text: str) -> str:
    return words(punctuation(trim(text)))
