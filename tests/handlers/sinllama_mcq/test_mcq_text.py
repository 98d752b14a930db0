"""The layouts and their readings are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcq.labels import Invalid
from mcq.text import Question, answer_line_ended, parse

ASKED = "ශ්\u200dරී ලංකාවේ පළමු අගමැති කවුද?"
ANSWER = "නිවැරදි පිළිතුර:"
PLAIN = ["කෝට්ටේ", "කාශ්\u200dයප රජු", "1505", "Kandy"]
AWKWARD = [
    PLAIN,
    ["A.D. 1505", "B.C. 543", "D.S. සේනානායක", "S.W.R.D. බණ්ඩාරනායක"],
    ["D.S. සේනානායක", "1505 A.D.", "543 B.C.", "C.W.W. කන්නන්ගර"],
    ["D. S. සේනානායක", "J. R. ජයවර්ධන", "D. B. විජේතුංග", "C. P. ද සිල්වා"],
    ["ක්\u200dරි.ව. 1505", "10:30*", "{x} (සමහර විට)", "නිවැරදි පිළිතුරක් නැත"],
]


def written(options=PLAIN, style="{})", gap="\n", answer=f"{ANSWER} B", question=ASKED):
    labelled = [f"{style.format(letter)} {option}" for letter, option in zip("ABCDE", options, strict=False)]
    return gap.join([question, *labelled, answer])


@pytest.mark.parametrize("options", AWKWARD)
@pytest.mark.parametrize("gap", ["\n", " ", "\r\n", "\n\n", "  \n  "])
@pytest.mark.parametrize("style", ["{})", "{}.", "{}:", "({})"])
def test_every_layout_of_the_contract(style, gap, options):
    for answer in ("B", "(B)", options[1], f"{style.format('B')} {options[1]}"):
        found = parse(written(options, style, gap, f"{ANSWER} {answer}"))
        assert found == Question(ASKED, options, "B")
        assert str(found) == written(options)


@pytest.mark.parametrize(
    "text",
    [
        written(style="**{})**", answer="**නිවැරදි පිළිතුර:** B"),
        written(style="- **{}**.", answer="**නිවැරදි පිළිතුර: B**"),
        written(style="[{}]", answer="Correct answer: b."),
        written(answer="පිළිතුර - B වේ."),
        written(answer="නිවැරදි පිළිතුර වන්නේ B"),
        written(answer=f"{ANSWER}\nB (ඡේදයේ සඳහන් වේ)"),
        written(answer=f"{ANSWER}{PLAIN[1].replace(chr(0x200D), '')}."),
        written() + "\n\n" + written(["1", "2", "3", "4"], answer=f"{ANSWER} D"),
        written(gap=""),
        written().replace(") ", ")"),
        written().replace("\nB)", " B)").replace("\nD)", "\tD)"),
        written().replace("A)", "a)").replace("B)", "b)").replace("C)", "c)").replace("D)", "d)"),
        written().replace("B)", "B.").replace("C)", "(C)").replace("D)", "D:"),
        written(gap=" ").replace("B)", "B.").replace("C)", "(C)").replace("D)", "D:"),
        written().replace("ප රජු", "ප\nරජු"),
    ],
)
def test_other_layouts(text):
    assert parse(text) == Question(ASKED, PLAIN, "B")


@pytest.mark.parametrize(
    "question",
    [
        "A.D. 1505 දී කුමක් සිදු විය ද?",
        "A. D. 1505 දී කුමක් සිදු විය ද?",
        f"{ANSWER} තෝරන්න. Plan A: කුමක් ද?",
        "ප්\u200dරකාශ කියවන්න.\nA. එක\nB. දෙක\nC. තුන\nD. හතර\nසත්\u200dය කුමක් ද?",
    ],
)
def test_a_question_may_hold_what_looks_like_labels(question):
    assert parse(written(question=question)) == Question(question, PLAIN, "B")


def test_options_may_mention_labels():
    options = ["(vitamin B)", "Plan C.", "A සහ B", "A) සහ B) දෙකම"]
    assert parse(written(options, answer=f"{ANSWER} A සහ B")) == Question(ASKED, options, "C")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no option A"),
        (written(PLAIN[:3]), "no option D"),
        (written(["x", "y", "අගමැති D.S. සේනානායක"]), "no option D"),
        (written(["x", "y", "අගමැති D. S. සේනානායක"]), "not four options"),
        (written(["x", "y", "අගමැති D. S. සේනානායක"], gap=" "), "not four options"),
        (written(["x", "y", "අගමැති D. S. සේනානායක"], style="{}."), "not four options"),
        (written([*PLAIN, "තව එකක්"]), "more than four"),
        (written([*PLAIN, "තව එකක්"], gap=" "), "more than four"),
        (written([*PLAIN, "තව එකක්"], gap=" ", style="{}."), "more than four"),
        (written().replace("B)", "A) නැවත\nB)"), "more than four"),
        (written(["x", "Vitamin C. y", "z", "w"], gap=" ", style="{}."), "not clear"),
        (written().replace("B)", "X").replace("C)", "B)").replace("X", "C)"), "in order"),
        (written(["x", "", "y", "z"]), "B is empty"),
        (written(["x", "y", "z", "\u200d"]), "D is empty"),
        (written(["කාශ්\u200dයප", "y", "කාශ්යප.", "z"]), "A and C are the same"),
        (written(question=""), "no question"),
        (written(answer=""), "no answer"),
        (written(answer=ANSWER), "no answer"),
        (written(answer=f"පැහැදිලි කිරීම: නැත\n{ANSWER} B"), "may not belong"),
        *(
            (written(answer=f"{ANSWER} {answer}"), "not one of the options")
            for answer in ["E", "ගම්පොළ", "A සහ B", "A, B", "A) 1505", "A (1505)", "D.S. සේනානායක", "A king", "150"]
        ),
    ],
)
def test_nothing_is_repaired_or_guessed(text, reason):
    with pytest.raises(Invalid, match=reason):
        parse(text)


def test_an_answer_that_was_cut_off_is_not_taken_for_a_letter():
    text = written(["D.S. සේනානායක", "x", "y", "z"], answer=f"{ANSWER} D")
    assert parse(text).answer == parse(text + "\n", cut_short=True).answer == "D"
    with pytest.raises(Invalid, match="cut short"):
        parse(text, cut_short=True)


def test_the_answer_line_ends_only_at_its_line_break():
    text = written(question=f"{ANSWER} තෝරන්න.", answer=f"{ANSWER}\nB\n")
    assert [end for end in range(len(text) + 1) if answer_line_ended(text[:end])] == [len(text)]


PIECES = st.sampled_from(["", " ", "\n", "x", "ය", "A)", "B.", "(C)", "D:", "E)", "D.S.", "\u200d", "**", ANSWER, "1"])


@given(st.lists(st.lists(PIECES, max_size=3).map("".join), min_size=5, max_size=5), st.sampled_from(["\n", " "]))
def test_whatever_is_accepted_is_in_the_text_word_for_word(noise, gap):
    text = written([f"{number}{each}" for number, each in enumerate(noise[1:])], gap=gap, question=f"Q{noise[0]}")
    try:
        found = parse(text)
    except Invalid:
        return
    assert len(set(found.options)) == 4
    assert all(" ".join(option.split()) in " ".join(text.split()) for option in found.options)
