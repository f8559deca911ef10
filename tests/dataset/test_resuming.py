"""A real `Trainer` stops and resumes: on the same data it goes on, and on other data it refuses."""

import gc
import json

import pytest
from support.stores import make_store, numbered

from tokenmill import Mix, TokenmillError, mix, prepare

pytestmark = pytest.mark.filterwarnings("ignore")

PHASES = [(0, {"web": 3, "math": 1}), ("24", {"math": 1})]


@pytest.fixture
def sources(tmp_path):
    return {
        name: make_store(tmp_path / name, numbered([size] * 24)).blocks(4) for name, size in (("web", 4), ("math", 8))
    }


@pytest.fixture
def train(tmp_path):
    """Trains in steps of 2 items up to a step, from the checkpoint of another. Gives the items that the model saw."""
    from support.leaks import PAIRS, build_model
    from transformers import Trainer, TrainingArguments

    def train(data, start, stop, **options):
        arguments = TrainingArguments(tmp_path, **PAIRS | {"save_strategy": "steps", "max_steps": stop} | options)
        trainer, seen = Trainer(build_model("llama", num_hidden_layers=1), arguments, train_dataset=data), []
        prepare(prepare(trainer))
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist()))
        trainer.train(str(tmp_path / f"checkpoint-{start}") if start else None)
        return seen

    gc.freeze()  # Each run of a trainer collects garbage, which would otherwise take most of its time.
    yield train
    gc.unfreeze()


def ids_of(data):
    return [item["input_ids"].tolist() for item in data]


def test_a_mix_resumes_only_with_its_items(sources, train, tmp_path):
    data = mix(sources, weights=PHASES, length=12)
    assert train(data.save(tmp_path / "mix"), 0, 2) == ids_of(data[:4])
    grown = make_store(tmp_path / "grown", numbered([4] * 25)).blocks(4)
    for other, options, difference in [
        (mix(sources | {"web": grown}, weights=PHASES, length=12), {}, "'web' had 24 documents .* now has 25"),
        (mix(sources, weights=PHASES, length=14, seed=1), {}, "the seed was 0, and is now 1"),
        (mix(sources, weights=[PHASES[0], (8, {"math": 1})], length=14), {}, "started at item 6, and now at 8"),
        (data[4:], {}, "the items were 0 to 12, and are now 4 to 12"),
        (sources["web"], {}, "the data was a Mix, and is now Blocks"),
        (data, {"gradient_accumulation_steps": 2}, "a step took 2 items on all devices, and now takes 4"),
    ]:
        with pytest.raises(TokenmillError, match=f"step 2 was trained on other data: .*{difference}"):
            train(other, 2, 3, **options)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert train(Mix.load(tmp_path / "mix"), 2, 4, restore_callback_states_from_checkpoint=True, **options) == ids_of(
        data[4:8]
    )
    with pytest.raises(TokenmillError, match="step 4 was trained on other data"):
        train(data[::-1], 4, 5)


def test_a_run_may_grow_or_start_other_data(sources, train, capsys):
    train(mix(sources, weights=PHASES, length=8), 0, 4)
    longer = mix(sources, weights=[*PHASES, (8, {"web": 1})], length=11)
    assert train(longer, 4, 6) == ids_of(longer[8:])
    assert "grown from 8 items to 11" in capsys.readouterr().err
    with pytest.raises(
        TokenmillError, match="the items were 0 to 11"
    ):  # The last step was short, so one would be lost.
        train(mix(sources, weights=[*PHASES, (8, {"web": 1})], length=14), 6, 7)
    other = mix(sources, seed=5)
    assert train(other, 4, 5, ignore_data_skip=True) == ids_of(other[:2])
    with pytest.raises(TokenmillError, match=r"started its data at step 4.* the 2 items that it has read"):
        train(other, 5, 6)


@pytest.mark.parametrize("form", ["blocks", "datasets"])
def test_shuffled_data_resumes_only_in_its_order(sources, train, form):
    def convert(blocks):
        return blocks.to_datasets() if form == "datasets" else blocks

    unbroken = train(convert(sources["web"]), 0, 3, save_steps=2)
    assert train(convert(sources["web"]), 2, 3) == unbroken[4:]
    with pytest.raises(TokenmillError, match="random with the seed 42, and is now random with the seed 1"):
        train(convert(sources["web"]), 2, 3, seed=1)
    with pytest.raises(TokenmillError, match=r"the blocks 0 to 24, and is now 23 to -1|has other rows"):
        train(convert(sources["web"][::-1]), 2, 3)


def test_going_through_a_mix_again_is_said(sources, train, capsys):
    for steps in (2, 3):
        train(mix(sources, length=4), 0, steps)
        assert ("start the mix 2 times" in capsys.readouterr().err) == (steps == 3)


def test_a_checkpoint_without_a_record_resumes_with_a_message(sources, train, tmp_path, capsys):
    train(data := mix(sources), 0, 1)
    state = json.loads((path := tmp_path / "checkpoint-1/trainer_state.json").read_text())
    del state["stateful_callbacks"]["TokenmillData"]
    path.write_text(json.dumps(state))
    assert train(data, 1, 2) == ids_of(data[2:4])
    assert "does not record its data" in capsys.readouterr().err
