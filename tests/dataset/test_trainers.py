"""Each common call of a trainer is right, or is refused before its first step."""

# ruff: noqa: F811
import gc
import pickle
import random
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest
from support.stores import EOS, make_store, numbered, tokenizer_file  # noqa: F401

import tokenmill
from tokenmill import TokenmillError, collate, mix, prepare
from tokenmill.api.export import export

pytestmark = pytest.mark.filterwarnings("ignore")

CHANGED = ([11, 12, 13], [21, 22, 23])
REST = [[30, 31, 32, 33, 34], [40, 41], [50, 51, 52, 53]]  # With the first, two blocks of 8. The last is padded.
TARGETS = [31, 32, 33, 34, 41, 51, 52, 53]
COLLATORS = ["DataCollatorWithPadding", "DataCollatorForSeq2Seq", "DataCollatorForLanguageModeling", "Flattening"]


@pytest.fixture
def tokenizer(tokenizer_file):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), pad_token=EOS, eos_token=EOS)


@pytest.fixture
def make_trainer(tmp_path, tokenizer):
    """`collator` may name one of transformers'. `options` go to the arguments."""
    import transformers
    from support.leaks import PAIRS, build_model

    def make(data, collator=None, *, sft=False, family="llama", processing_class=None, **options):
        model = build_model(family, num_hidden_layers=1)
        if collator == "Flattening":
            collator = transformers.DataCollatorWithFlattening()
        elif isinstance(collator, str):
            collator = getattr(transformers, collator)(tokenizer, **{"mlm": False} if "Language" in collator else {})
        if sft:
            from trl import SFTConfig, SFTTrainer

            return SFTTrainer(
                model, SFTConfig(tmp_path, **PAIRS | options, bf16=False), collator, data, None, tokenizer
            )
        arguments = transformers.TrainingArguments(tmp_path, **PAIRS | options)
        return transformers.Trainer(model, arguments, collator, data, processing_class=processing_class)

    gc.freeze()  # Each run of a trainer collects garbage, which would otherwise take most of its time.
    yield make
    gc.unfreeze()


def export_blocks(store, output, **options):
    from datasets import load_from_disk

    export(store, to="arrow", output=output, **options)
    return load_from_disk(output)


def make_blocks(path, first=CHANGED[0], form="blocks"):
    blocks = make_store(path / "tokens", [first, *REST]).blocks(8, last="pad", boundaries=True)
    if form == "export":
        return export_blocks(path / "tokens", path / f"out-{first[0]}", block_size=8, last="pad")
    if form == "torch":
        return blocks.to_datasets().with_format("torch")
    return {"blocks": lambda: blocks, "mix": lambda: mix({"all": blocks}), "datasets": blocks.to_datasets}[form]()


def run_first_step(trainer):
    """The ids that the model gets in its first step, their logits, and the targets."""
    model, seen = trainer.model, {}
    head, step = model.get_output_embeddings(), trainer.training_step

    def keep_logits(module, inputs, outputs):
        seen["logits"] = head(outputs[0]).detach().flatten(0, 1)  # SFTTrainer never computes them whole.

    def keep_batch(model, batch, *more):
        seen.update(batch)
        return step(model, batch, *more)

    model.base_model.register_forward_hook(keep_logits)
    trainer.training_step = keep_batch
    trainer.train()
    labels = seen["labels"][:, 1:]
    return seen["input_ids"].flatten(), seen["logits"], sorted(labels[labels != -100].tolist())


def check_right(path, form, make):
    """Changing the first document changes its own logits and no others, and no document's start is a target."""
    steps = [run_first_step(make(make_blocks(path, first, form))) for first in CHANGED]
    (ids, logits, targets), (other_ids, other_logits, _) = steps
    assert (ids != other_ids).sum() == 3
    assert (logits != other_logits).any(dim=1).tolist() == (ids != other_ids).tolist()
    assert targets == [12, 13, *TARGETS]


def check_refused(make, match, error=TokenmillError):
    steps = []
    with pytest.raises(error, match=match):
        trainer = make()
        trainer.training_step = lambda *batch: steps.append(batch)
        trainer.train()
    assert not steps


@pytest.mark.parametrize("form", ["blocks", "datasets", "export"])
@pytest.mark.parametrize("collator", [None, collate])
def test_trainer_is_right_with_no_collator_or_with_collate(tmp_path, make_trainer, form, collator):
    check_right(tmp_path, form, partial(make_trainer, collator=collator))


def test_the_check_finds_a_leak(tmp_path, make_trainer):
    def with_mask(items):
        return (batch := collate(items)) | {"attention_mask": batch["input_ids"] >= 0}

    with pytest.raises(AssertionError, match="True != False"):
        check_right(tmp_path, "blocks", partial(make_trainer, collator=with_mask))


@pytest.mark.parametrize("form", ["blocks", "mix", "datasets", "torch"])
@pytest.mark.parametrize("collator", [None, *COLLATORS])
def test_collators_that_pad_or_join_are_refused(tmp_path, make_trainer, tokenizer, form, collator):
    data = make_blocks(tmp_path, form=form)
    check_refused(lambda: make_trainer(data, collator, processing_class=tokenizer), r"tokenmill\.prepare\(trainer\)")


@pytest.mark.parametrize("collator", [None, *COLLATORS])
def test_prepare_makes_any_collator_right(tmp_path, make_trainer, tokenizer, collator):
    check_right(tmp_path, "blocks", lambda data: prepare(make_trainer(data, collator, processing_class=tokenizer)))


@pytest.mark.parametrize("boundaries", [None, False])
def test_a_loss_mask_is_never_overwritten(tmp_path, make_trainer, tokenizer_file, boundaries):
    rows = [{"prompt": "a" * size, "completion": "b"} for size in range(1, 5)]
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    tokens = tokenmill.tokenize(rows, tokenizer_file, tmp_path / "chat", chat=True, chat_template=template)
    blocks = tokens.blocks(24, boundaries=boundaries)
    assert (len(blocks), "position_ids" in blocks[0]) == (2, boundaries is None)
    check_refused(lambda: make_trainer(blocks, "DataCollatorForLanguageModeling"), "loss mask")
    *_, targets = run_first_step(prepare(make_trainer(blocks, "DataCollatorForLanguageModeling")))
    assert targets == sorted([*tokenmill.Tokenizer.load(tokenizer_file).encode("b<eos>", parse_special=True)] * 4)


@pytest.mark.parametrize("form", ["datasets", "export"])
@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"max_length": None, "remove_unused_columns": False}])
def test_sft_trainer_is_right(tmp_path, make_trainer, form, options):
    check_right(tmp_path, form, partial(make_trainer, sft=True, **options))


@pytest.mark.parametrize("form", ["datasets", "export"])
def test_sft_trainer_is_right_under_prepare(tmp_path, make_trainer, form):
    check_right(tmp_path, form, lambda data: prepare(make_trainer(data, sft=True)))


def test_sft_trainer_may_neither_cut_blocks_nor_pack_them_again(tmp_path, make_trainer):
    data, sft = make_blocks(tmp_path, form="datasets"), partial(make_trainer, sft=True)
    for strategy in ("bfd", "wrapped"):
        check_refused(partial(sft, data, packing=True, packing_strategy=strategy), "packing=False")
    check_refused(partial(sft, data, max_length=6), "max_length=None")
    plain = tokenmill.Tokens.open(tmp_path / "tokens").blocks(7).to_datasets()
    check_refused(partial(sft, plain, max_length=6), "max_length=None")
    assert run_first_step(prepare(sft(plain)))[0].unique().numel() == 14


DERIVED = {
    "shuffle": lambda data: data.shuffle(seed=0),
    "split": lambda data: data.train_test_split(1)["train"],
    "filter": lambda data: data.filter(lambda row: row["input_ids"][0] > 0),
    "map": lambda data: data.map(lambda row: {"first": row["input_ids"][0]}),
    "column": lambda data: data.add_column("number", [0, 1]),
    "flat": lambda data: data.select([1, 0]).flatten_indices(),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_derived_dataset_is_guarded_too(tmp_path, make_trainer, tokenizer, derive):
    data = derive(make_blocks(tmp_path, form="datasets"))
    check_refused(partial(make_trainer, data, processing_class=tokenizer), r"tokenmill\.prepare\(trainer\)")
    check_refused(partial(make_trainer, data, sft=True, packing=True), "packing=False")
    with pytest.raises(TokenmillError, match="losing their position_ids"):
        data.map(remove_columns=["position_ids", "seq_lengths"])


@pytest.mark.parametrize("padding_free", [False, True])
def test_an_export_that_sft_trainer_cuts_is_refused(tmp_path, make_trainer, padding_free):
    cut = partial(make_trainer, make_blocks(tmp_path, form="export"), sft=True, max_length=6, padding_free=padding_free)
    check_refused(lambda: prepare(cut()), "max_length=None")
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        cut().train()


@pytest.mark.parametrize("form", ["blocks", "mix", "datasets", "export"])
def test_prepare_allows_for_one_packed_block_among_many(tmp_path, make_trainer, form):
    tokens = make_store(tmp_path / "tokens", [[9] * 6, [9] * 2, [9] * 4 * 200])  # Only block 1 has two documents.
    blocks = tokens.blocks(4, boundaries=True)
    data = {"blocks": lambda: blocks, "mix": lambda: mix({"all": blocks}), "datasets": blocks.to_datasets}.get(
        form, partial(export_blocks, tmp_path / "tokens", tmp_path / "out", block_size=4)
    )()
    assert len(list(prepare(make_trainer(data)).get_train_dataloader())) == 101
    with pytest.raises(TokenmillError, match="see each other"):
        trainer = prepare(make_trainer(data, family="bloom"))
        assert form == "export"  # Which does not say how it was packed.
        list(trainer.get_train_dataloader())


def test_other_libraries_refuse_what_no_code_of_ours_sees(tmp_path, make_trainer, tokenizer):
    exported = make_blocks(tmp_path, form="export")
    check_refused(partial(make_trainer, exported, sft=True, packing=True), "Packing requires", TypeError)
    check_refused(partial(make_trainer, exported, processing_class=tokenizer), "attention_mask", ValueError)
    check_refused(partial(make_trainer, make_blocks(tmp_path), sft=True), "must be a `Dataset`", TypeError)


@pytest.mark.parametrize("form", ["blocks", "datasets"])
def test_a_model_that_takes_no_positions_is_refused(tmp_path, make_trainer, form):
    check_refused(partial(make_trainer, make_blocks(tmp_path, form=form), collate, family="bloom"), '"document"')


@pytest.mark.parametrize("family", ["bloom", "lfm2"])
def test_any_model_takes_one_document_in_a_block(tmp_path, make_trainer, family):
    apart = make_store(tmp_path / "tokens", [CHANGED[0], *REST]).blocks(
        8, packing="document", last="pad", boundaries=True
    )
    for finish in (prepare, lambda trainer: trainer):
        trainer = finish(make_trainer(apart, collate, family=family, per_device_train_batch_size=4))
        assert run_first_step(trainer)[2] == [12, 13, *TARGETS]
    exported = export_blocks(tmp_path / "tokens", tmp_path / "out", block_size=8, packing="document", last="pad")
    trainer = prepare(make_trainer(exported, family=family, per_device_train_batch_size=4))
    assert run_first_step(trainer)[2] == [12, 13, *TARGETS]


def test_context_parallelism_is_refused(tmp_path, make_trainer, monkeypatch):
    """Accelerate's own configuration and hooks, without the ranks."""
    from accelerate import ParallelismConfig
    from accelerate.big_modeling import _attach_context_parallel_hooks
    from torch.utils.data import DataLoader

    hooked, trainer = (make_trainer(make_blocks(tmp_path), collate) for _ in range(2))
    _attach_context_parallel_hooks(hooked.model)
    check_refused(partial(prepare, hooked), "see each other")
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(cp_size=2))
    data = trainer.train_dataset
    for call in (partial(prepare, trainer), partial(collate, list(data)), partial(list, DataLoader(data, 2))):
        with pytest.raises(TokenmillError, match="context or sequence parallelism"):
            call()


@pytest.mark.parametrize("form", ["blocks", "datasets", "torch"])
def test_a_plain_loader_and_a_collator_of_ones_own_work(tmp_path, form):
    from torch.utils.data import DataLoader

    data, wanted = make_blocks(tmp_path, form=form), [[11, 12, 13, *REST[0]], [*REST[1], *REST[2], 0, 0]]
    (batch,) = DataLoader(data, 2, collate_fn=lambda items: [tuple(item["input_ids"].tolist()) for item in items])
    assert list(map(list, batch)) == wanted
    (batch,) = DataLoader(data, 2)
    assert batch["input_ids"].tolist() == wanted
    (batch,) = pickle.loads(pickle.dumps(list(DataLoader(data, 2, collate_fn=list))))
    assert collate(batch)["seq_idx"].tolist() == [[0, 0, 0, 1, 1, 1, 1, 1], [2, 2, 3, 3, 3, 3, 4, 4]]


def test_one_packed_block_in_a_batch_is_enough_for_seq_idx(tmp_path):
    (packed,) = make_blocks(tmp_path).__getitems__([0])
    apart = tokenmill.Tokens.open(tmp_path / "tokens").blocks(8, packing="document", last="pad", boundaries=True)
    (alone,) = apart.__getitems__([0])
    assert ["seq_idx" in collate(items) for items in ([alone, alone], [alone, packed])] == [False, True]


def make_phases(path, length=48):
    sources = {name: make_store(path / name, numbered([4] * 24)).blocks(4) for name in ("web", "math")}
    return mix(sources, weights=[(0, {"web": 1}), (length // 2, {"math": 1})], length=length, max_epochs=10**6)


def test_a_shuffled_mix_with_phases_is_refused(tmp_path, make_trainer):
    from torch.utils.data import DataLoader, DistributedSampler

    data = make_phases(tmp_path)
    check_refused(partial(make_trainer, data), "has phases")
    with pytest.raises(TokenmillError, match="shuffle=False"):
        next(iter(DataLoader(data, 2, sampler=DistributedSampler(data, 2, 0))))
    assert len(list(DataLoader(data[24:], 2, shuffle=True))) == 12  # One phase has no order to lose.


@pytest.mark.parametrize(("size", "batches"), [(1, 16), (2, 2), (3, 1), (8, 1)])
def test_a_shuffle_is_found_at_once(tmp_path, size, batches):
    data = make_phases(tmp_path, 100_000)
    for seed in range(50):
        fresh, order = data[:], iter(random.Random(seed).sample(range(len(data)), size * batches))
        with pytest.raises(TokenmillError, match="has phases"):
            for _ in range(batches):
                fresh.__getitems__(islice(order, size))


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize(("length", "ranks"), [(49, 1), (49, 3), (49, 8), (4101, 64)])
def test_no_reader_in_order_is_refused(tmp_path, size, length, ranks):
    """One mix serves two ranks, each with a look at the first batches, two epochs and a resumed one."""
    from accelerate.data_loader import BatchSamplerShard
    from torch.utils.data import BatchSampler, DistributedSampler

    data = make_phases(tmp_path, length)
    for rank in (0, ranks - 1):
        strided = BatchSampler(DistributedSampler(data, ranks, rank, shuffle=False), size, False)
        for batches in map(list, (strided, BatchSamplerShard(BatchSampler(range(length), size, False), ranks, rank))):
            for batch in [*batches[:2], *batches, *batches, *batches[len(batches) // 3 :]]:
                assert len(data.__getitems__(batch)) == len(batch)


def test_prepare_keeps_a_mixs_order_and_resumes_it(tmp_path, make_trainer):
    data, seen = make_phases(tmp_path, 12), []
    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        trainer = prepare(make_trainer(data, max_steps=6, save_strategy="steps", save_steps=4))
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist()))
        trainer.train(checkpoint)
    assert seen == [item["input_ids"].tolist() for item in (*data, *data[8:])]


def test_prepare_covers_evaluation(tmp_path, make_trainer):
    packed = make_blocks(tmp_path)
    apart = tokenmill.Tokens.open(tmp_path / "tokens").blocks(8, packing="document", last="pad", boundaries=True)
    trainer = prepare(make_trainer(apart))
    with pytest.raises(TokenmillError, match="has not been tried"):
        trainer.evaluate(packed)
    trainer.eval_dataset = {"packed": packed, "apart": apart}
    losses = prepare(trainer).evaluate()
    assert losses["eval_packed_loss"] == pytest.approx(losses["eval_apart_loss"], abs=1e-5)


def test_a_sharded_model_is_tried_when_training_begins(tmp_path, make_trainer):
    trainer = make_trainer(make_blocks(tmp_path), family="bloom")
    trainer.is_fsdp_enabled = True
    prepare(trainer).is_fsdp_enabled = False
    check_refused(lambda: trainer, "see each other")


def test_what_else_prepare_refuses(tmp_path, make_trainer):
    from torch.utils.data import DataLoader

    blocks = make_blocks(tmp_path)
    own_loader, many_gpus = make_trainer(blocks), make_trainer(blocks)
    own_loader.get_train_dataloader = partial(DataLoader, blocks, 2)
    many_gpus.args = SimpleNamespace(n_gpu=2)
    for trainer, match in [
        (own_loader, "build it with the trainer's data_collator"),
        (many_gpus, "torchrun"),
        (own_loader.model, "use collate_for"),
        (make_trainer(None), "no data"),
        (make_trainer([{"text": "a"}]), "Tokens.blocks"),
        (make_trainer(tokenmill.Tokens.open(tmp_path / "tokens").blocks(99)), "no blocks"),
    ]:
        with pytest.raises(TokenmillError, match=match):
            prepare(trainer)


def test_prepare_does_not_discard_what_a_collator_does(tmp_path, make_trainer, tokenizer):
    from transformers import DataCollatorForLanguageModeling, DefaultDataCollator

    class Subclass(DefaultDataCollator):
        pass

    def mask_even(items, inner=collate):
        batch = inner(items)
        return batch | {"labels": batch["labels"].masked_fill(batch["labels"] % 2 == 0, -100)}

    blocks, tokenizer.mask_token = make_blocks(tmp_path), EOS
    for own in (mask_even, partial(mask_even), Subclass()):
        check_refused(lambda own=own: prepare(make_trainer(blocks, own)), "wrap trainer.data_collator")
    check_refused(lambda: prepare(make_trainer(blocks, DataCollatorForLanguageModeling(tokenizer))), "mlm=False")
    trainer = prepare(prepare(make_trainer(blocks, collate)))
    trainer.data_collator = partial(mask_even, inner=trainer.data_collator)
    assert run_first_step(trainer)[2] == [13, 31, 33, 41, 51, 53]


@pytest.mark.parametrize("options", [{}, {"sft": True}, {"sft": True, "packing": True, "max_length": 8}])
def test_prepare_takes_an_export_of_documents(tmp_path, make_trainer, options):
    packed = make_blocks(tmp_path)
    documents = export_blocks(tmp_path / "tokens", tmp_path / "out")
    trainer = prepare(make_trainer(documents, per_device_train_batch_size=4, learning_rate=0, **options))
    wanted = trainer.model(**collate(list(packed))).loss.item()
    assert trainer.train().training_loss == pytest.approx(wanted, abs=1e-5)
    assert run_first_step(trainer)[2] == [12, 13, *TARGETS]


def test_prepare_loses_nothing_of_rows_from_elsewhere(make_trainer):
    rows = [
        {"input_ids": [0, 5, 6], "labels": [-100, -100, 6], "attention_mask": [0, 1, 1]},
        {"input_ids": [7, 8], "labels": [7, 8], "attention_mask": [1, 1]},
    ]
    batch = prepare(make_trainer(rows)).data_collator(rows)
    assert batch["attention_mask"].tolist() == [[0, 1, 1], [1, 1, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 6], [7, 8, -100]]
    check_refused(lambda: prepare(make_trainer([row | {"pixel_values": [0]} for row in rows])), "pixel_values")


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
def test_the_batches_of_an_iterable_dataset_are_not_cut_up(tmp_path, make_trainer, family):
    trainer = make_trainer(make_blocks(tmp_path, form="datasets").to_iterable_dataset(), family=family)
    trainer.data_collator = tokenmill.collate_for(trainer.model)
    with pytest.raises(TokenmillError, match="being cut up"):
        next(iter(trainer.get_train_dataloader()))
    (batch,) = prepare(trainer).get_train_dataloader()
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 8, 10, 14, 16]


@pytest.mark.parametrize("boundaries", [False, True])
def test_blocks_must_fit_the_models_tables(tmp_path, make_trainer, boundaries):
    from support.leaks import VOCAB_SIZE, build_model

    high = make_store(tmp_path / "high", [[5, VOCAB_SIZE]] * 2).blocks(4, boundaries=boundaries)
    check_refused(lambda: prepare(make_trainer(high)), "hold the id 300, but the model has rows for 300")
    long = make_store(tmp_path / "long", [[VOCAB_SIZE - 1] * 33])
    fitting, too_long = (list(long.blocks(size, boundaries=boundaries)) for size in (32, 33))
    for family in ("gpt2", "opt", "llama"):
        model = build_model(family, num_hidden_layers=1, max_position_embeddings=32)
        collator = tokenmill.collate_for(model)
        assert model(**collator(too_long if family == "llama" else fitting)).loss > 0
        if family != "llama":
            with pytest.raises(TokenmillError, match="needs 33 positions, but the model has learned 32"):
                collator(too_long)


def test_the_trainers_tokenizer_must_be_the_stores(tmp_path, make_trainer, tokenizer, tokenizer_file):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    other = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({f"w{at}": at for at in range(9)})))
    blocks = tokenmill.tokenize(["q#z!j@x$" * 2], tokenizer_file, tmp_path / "tokens", eos=False).blocks(8)
    assert prepare(make_trainer(blocks, processing_class=tokenizer)).train().training_loss > 0
    for data in (blocks, mix({"all": blocks})):
        with pytest.raises(TokenmillError, match="another tokenizer"):
            prepare(make_trainer(data, processing_class=other))


def test_a_batch_moves_to_a_device(tmp_path):
    from torch.utils.data import DataLoader

    (batch,) = DataLoader(make_blocks(tmp_path), 2, collate_fn=collate)
    moved = pickle.loads(pickle.dumps(batch)).to("meta")
    assert [name for name, value in moved.items() if not getattr(value, "is_meta", False)] == [
        "max_length_q",
        "max_length_k",
        "use_cache",
    ]
    assert (moved["max_length_q"], moved["use_cache"], batch["labels"].is_meta) == (5, False, False)


def test_only_the_first_rank_speaks(tmp_path, capsys, monkeypatch):
    tokens = make_store(tmp_path, numbered([9, 9]))
    for rank, quiet, lines in [("0", False, 2), ("0", True, 1), ("1", False, 0)]:
        monkeypatch.setenv("RANK", rank)
        mix({"all": tokens.blocks(4, quiet=quiet)}, max_epochs=0.5)
        assert capsys.readouterr().err.count("\n") == lines
