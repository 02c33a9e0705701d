import math

from configurator import Config

import pytest
import torch

from utils.decision.calibration import Calibration, Scored, fit, measures
from utils.decision.examples import Variation
from utils.decision.model import ENCODER_TYPES, NO_OPTION, loss_terms
from utils.decision.questions import Question
from utils.decision.task import open_decision_model
from utils.errors import UserError

COLOURS = ["red", "green", "blue", "very long red", "a blue story", "the green and the red"]
LONG = "the story is very long and " * 5


def opened(decision, **settings):
    defaults = {"chunk_positions": "learned", "options_apart": False, "head_layers": 2}
    one = open_decision_model(None, Config(decision | defaults | settings | {"encoder": str(decision["encoder"])}))
    torch.manual_seed(0)
    for parameter in one.model.heads.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return one.model.eval(), one.collator


def ask(state, names=COLOURS, kind="choice", target=None):
    return Question(state, "which colour?", kind, names, [""] * len(names), target)


def test_each_loss_term_has_its_worked_value():
    logits = torch.tensor([[math.log(0.5), math.log(0.3), math.log(0.2), NO_OPTION]] * 3)
    targets = torch.tensor([[0.1, 0.2, 0.7, 0], [1, 0, 0, 0], [0.5, 0, 0.5, 0]])
    terms = loss_terms(logits, torch.full((3,), math.log(3)), targets, torch.tensor([True, False, True]))
    assert {name: term.tolist() for name, term in terms.items()} == {
        "soft": pytest.approx([0.0693147 + 0.2407946 + 1.1266065, 0.6931472, 1.1512925]),
        "hard": pytest.approx([1.6094379, 0.6931472, 1.1512925]),  # the last row's top is a tie
        "brier": pytest.approx([0.16 + 0.01 + 0.25, 0.25 + 0.09 + 0.04, 0.09 + 0.09]),
        "ord": pytest.approx([0.5 * 2 + 0.3, 0, 1]),
        "conf": pytest.approx([1.3862944, 0.2876821, 0.2876821]),  # a confidence of 3/4: wrong, right, right
    }


@pytest.mark.parametrize("temperature", [0.5, 2.5])
def test_fitting_recovers_a_known_temperature_and_confidence(temperature):
    torch.manual_seed(0)
    true = 1.5 * torch.randn(4000, 4)
    labels = torch.eye(4)[true.softmax(dim=1).multinomial(1)[:, 0]]
    claimed = 2 * true.softmax(dim=1).amax(dim=1).logit() + 1
    parts = ((temperature * true).tolist(), claimed.tolist(), labels.tolist())
    rows = [Scored("choice", *row, "a", False) for row in zip(*parts, strict=True)]
    calibration = fit(rows)
    assert calibration.temperature == pytest.approx(temperature, rel=0.05)
    assert calibration[1:] == pytest.approx((0.5, -0.5), abs=0.08)
    figures = measures(rows, {"choice": calibration})["choice"]
    assert figures["after"]["calibration_error"] < 0.03 < 0.1 < figures["before"]["calibration_error"]


def test_rows_that_are_all_right_do_not_make_the_model_certain():
    calibration = fit([Scored("boolean", [0.0, 1.0], 1.0, [0.0, 1.0], "yes", False)] * 30)
    log_p, confidence = calibration.apply(torch.tensor([0.0, 1.0]), torch.tensor(1.0))
    assert 0.9 < log_p[1].exp() < 0.99 and 0.9 < confidence < 0.99


def test_the_figures_have_their_worked_values():
    cases = [(0.9, 2.0, 1), (0.9, 0.0, 0), (0.3, 0.0, 0), (0.3, 1.0, 0)]  # p of the second option, confidence, label
    rows = [Scored("score", [math.log(1 - p), math.log(p)], c, [1 - y, y], str(y), False) for p, c, y in cases]
    result = measures(rows, {"score": Calibration()})["score"]
    expected = {"accuracy": 0.75, "brier": (0.02 + 1.62 + 0.18 + 0.18) / 4, "calibration_error": (0.4 + 0.3) / 2}
    expected |= {"confidence_auroc": 2.5 / 3, "ordinal_error": (0.1 + 0.9 + 0.3 + 0.3) / 4, "correlation": 3**-0.5}
    expected["log_loss"] = -math.log(0.9 * 0.1 * 0.7 * 0.7) / 4
    assert {name: result["after"][name] for name in expected} == pytest.approx(expected)
    assert result["by_label"]["0"] == {"rows": 3, "accuracy": pytest.approx(2 / 3)}


@pytest.mark.parametrize("kind", ENCODER_TYPES)
def test_packed_sequences_get_the_states_that_the_encoder_gives_each_alone(decision, encoders, kind):
    model, collator = opened(decision | {"encoder": encoders / kind}, options_apart=True)
    batch, states = collator.collate([ask(LONG), ask("red")]), []
    model.heads.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    model(batch)
    assert len(batch.tokens) < batch.sequences.max()
    for sequence in range(batch.sequences.max() + 1):
        own = batch.sequences.flatten() == sequence
        alone = model.encoder(batch.tokens.flatten()[own][None]).last_hidden_state[0]
        torch.testing.assert_close(states[0][own], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "mpnet"])
@pytest.mark.parametrize("options_apart", [False, True])
def test_the_options_order_their_split_and_the_batch_change_no_logit(decision, encoders, kind, options_apart):
    decision |= {"encoder": encoders / kind, "options_apart": options_apart}
    (model, whole), (_, split) = opened(decision, max_length=64), opened(decision, max_length=22)
    assert [len(collator.encode(ask(LONG)).option_groups) > 1 for collator in (whole, split)] == [False, True]
    expected = model(whole.collate([ask(LONG)]))
    others = model(split.collate([ask("red", COLOURS[:2]), ask(LONG, COLOURS[::-1]), ask(LONG * 2, kind="score")]))
    torch.testing.assert_close(others["logits"][1].flip(0), expected["logits"][0], atol=1e-4, rtol=0)
    torch.testing.assert_close(others["confidence"][1], expected["confidence"][0], atol=1e-4, rtol=0)


def test_a_shared_state_is_encoded_once_and_an_option_is_never_cut(decision):
    _, collator = opened(decision)
    one, three = (collator.collate([ask(LONG, COLOURS[i:]) for i in range(n)]) for n in (1, 3))
    assert (one.chunks > 0).sum() == (three.chunks > 0).sum() == 30 - 8 + 3 * 2
    assert (one.n_cut, collator.collate([ask(LONG * 2)]).n_cut) == (0, 1)
    assert collator.encode(ask("[SEP]")).start.count(3) == 2
    with pytest.raises(UserError, match="max_length is 32"):
        collator.encode(ask("red", ["red", LONG]))


def test_choice_options_are_shuffled_sampled_and_renamed_with_their_targets_and_ordered_ones_stay():
    variation = Variation(seed=0, shuffle_options=True, options_per_row=3, rename_options=0.5)
    target = [0, 0.75, 0, 0, 0.25, 0]
    varied = [variation.apply(ask("red", target=target), epoch, 7) for epoch in range(40)]
    for question in varied:
        texts = [text or name for name, text in zip(question.names, question.descriptions, strict=True)]
        assert len(texts) == 3 and sum(question.target) == 1
        assert question.target == [target[COLOURS.index(text)] for text in texts]
    assert {question.target.index(0.75) for question in varied} == {0, 1, 2}
    assert 10 < sum(question.names[0] == "option 1" for question in varied) < 30
    ordered = ask("red", kind="score", target=target)
    assert variation.apply(ordered, 0, 7) == ordered
