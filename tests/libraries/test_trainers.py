"""Subclasses of the Hugging Face Trainer, with tiny randomly initialized models. Run with scripts/test-libraries."""

from collections import Counter
from itertools import chain, islice

import datasets
import pytest
import tokenizers
import torch
import transformers
from accelerate import Accelerator
from support.processes import run_on_ranks

import rankwise.transformers

TRAINING_DEFAULTS = {
    "use_cpu": True,
    "ddp_backend": "gloo",
    "report_to": [],
    "disable_tqdm": True,
    "num_train_epochs": 1,
}
VOCABULARY = ["<pad>", "<end>", *(f"w{index}" for index in range(64))]


def create_word_tokenizer():
    token_ids = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


def create_language_model():
    """Return a model and its tokenizer."""
    sizes = {"vocab_size": len(VOCABULARY), "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=create_word_tokenizer(), pad_token="<pad>", eos_token="<end>"
    )
    return model, tokenizer


@pytest.mark.parametrize("is_iterable", [False, True])
def test_grpo_trains_on_same_prompts_as_base_trainer_and_resumes(is_iterable, tmp_path):
    import trl

    class RankwiseTrainer(rankwise.transformers.Trainer, trl.GRPOTrainer):
        pass

    def run_training(rank, trainer_class, checkpoint=None):
        prompt_batches = []

        def compute_rewards(prompts, completions, **columns):
            prompt_batches.append(list(prompts))
            return [float(len(completion)) for completion in completions]

        model, tokenizer = create_language_model()
        arguments = trl.GRPOConfig(
            str(tmp_path / trainer_class.__name__),
            max_completion_length=2,
            bf16=False,
            gradient_checkpointing=False,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            num_generations=2,
            max_steps=4 if is_iterable else -1,
            **TRAINING_DEFAULTS,
        )
        dataset = datasets.Dataset.from_dict({"prompt": VOCABULARY[2:34]})
        dataset = dataset.to_iterable_dataset(4) if is_iterable else dataset
        trainer = trainer_class(
            model=model, reward_funcs=compute_rewards, args=arguments, train_dataset=dataset, processing_class=tokenizer
        )
        trainer.train(checkpoint)
        return trainer.state.global_step, prompt_batches

    uninterrupted = run_on_ranks(2, run_training, RankwiseTrainer)
    if not is_iterable:  # Accelerate divides a stream in another order.
        assert uninterrupted == run_on_ranks(2, run_training, trl.GRPOTrainer)
    assert [step_count for step_count, _ in uninterrupted] == [4, 4]
    assert Counter(chain(*uninterrupted[0][1], *uninterrupted[1][1])) == dict.fromkeys(VOCABULARY[2:34], 2)
    resumed = run_on_ranks(2, run_training, RankwiseTrainer, str(tmp_path / RankwiseTrainer.__name__ / "checkpoint-2"))
    assert resumed == [(4, prompt_batches[2:]) for _, prompt_batches in uninterrupted]


@pytest.mark.parametrize("case", ["no_duplicates", "multiple_datasets"])
def test_sentence_transformers_batches_are_sharded_whole_and_resume(case, tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    class RecordingTrainer(rankwise.transformers.Trainer, st.SentenceTransformerTrainer):
        def training_step(self, model, inputs, *args):
            self.batches.append((inputs["anchor_input_ids"] - 2).tolist())
            return super().training_step(model, inputs, *args)

    def create_pair_dataset(indices):
        return datasets.Dataset.from_dict(
            {"anchor": [f"w{index}" for index in indices], "positive": [f"w{index} w63" for index in indices]}
        )

    def run_training(rank, checkpoint=None):
        embedding = StaticEmbedding(create_word_tokenizer(), embedding_dim=4)
        model = st.SentenceTransformer(modules=[embedding], device="cpu")
        if case == "no_duplicates":
            dataset, options = create_pair_dataset([*range(4)] * 8), {"batch_sampler": case}
        else:
            dataset = datasets.DatasetDict(a=create_pair_dataset(range(16)), b=create_pair_dataset(range(16, 32)))
            options = {}
        arguments = st.SentenceTransformerTrainingArguments(
            str(tmp_path), per_device_train_batch_size=4, save_steps=2, **options, **TRAINING_DEFAULTS
        )
        loss = MultipleNegativesRankingLoss(model)
        trainer = RecordingTrainer(model=model, args=arguments, train_dataset=dataset, loss=loss)
        trainer.batches = []
        trainer.train(checkpoint)
        return trainer.batches

    shards = run_on_ranks(2, run_training)
    batches = list(chain(*shards))
    assert len(batches) == 8
    if case == "no_duplicates":
        assert all(sorted(batch) == [0, 1, 2, 3] for batch in batches)
    else:
        assert sorted(chain(*batches)) == list(range(32))
        assert all(len({index // 16 for index in batch}) == 1 for batch in batches)
    assert run_on_ranks(2, run_training, str(tmp_path / "checkpoint-2")) == [shard[2:] for shard in shards]


def test_sentence_transformers_sampler_with_low_len_takes_same_steps_as_base_trainer(tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    class RankwiseTrainer(rankwise.transformers.Trainer, st.SentenceTransformerTrainer):
        pass

    def count_steps(trainer_class):
        model = st.SentenceTransformer(
            modules=[StaticEmbedding(create_word_tokenizer(), embedding_dim=4)], device="cpu"
        )
        anchors = ["w0"] * 16 + VOCABULARY[3:19]  # No two of the first 16 can share a batch.
        dataset = datasets.Dataset.from_dict({"anchor": anchors, "positive": VOCABULARY[30:62]})
        options = {
            "batch_sampler": "no_duplicates",
            "eval_strategy": "epoch",
            **TRAINING_DEFAULTS,
            "num_train_epochs": 2,
        }
        arguments = st.SentenceTransformerTrainingArguments(str(tmp_path), per_device_train_batch_size=4, **options)
        arguments.dataloader_drop_last = False  # The default in one process, but not in a process group.
        loss = MultipleNegativesRankingLoss(model)
        trainer = trainer_class(model=model, args=arguments, train_dataset=dataset, eval_dataset=dataset, loss=loss)
        return trainer.train().global_step

    def run_trainers(rank):
        with pytest.warns(UserWarning, match="more items than its __len__"):
            return count_steps(RankwiseTrainer), count_steps(st.SentenceTransformerTrainer)

    assert run_on_ranks(1, run_trainers) == [(16, 16)]


def test_sft_refuses_sampler_over_rearranged_rows_and_has_same_eval_loss_on_any_world_size(tmp_path):
    import trl

    class RankwiseTrainer(rankwise.transformers.Trainer, trl.SFTTrainer):
        pass

    lengths = [2 + index % 6 for index in range(17)]
    dataset = datasets.Dataset.from_dict({"input_ids": [list(range(2, 2 + length)) for length in lengths]})

    def create_trainer(train_dataset, batch_sampler=None, **options):
        torch.manual_seed(0)
        model, tokenizer = create_language_model()
        options |= {"bf16": False, "gradient_checkpointing": False, "max_length": 8, **TRAINING_DEFAULTS}
        arguments = trl.SFTConfig(str(tmp_path), per_device_train_batch_size=2, **options)
        return RankwiseTrainer(model, arguments, None, train_dataset, dataset, tokenizer, batch_sampler=batch_sampler)

    def run_trainers(rank):
        sampler = rankwise.TokenBatchSampler(lengths, 16)
        with pytest.raises(ValueError, match="Set shuffle_dataset=False"):
            create_trainer(dataset, sampler, shuffle_dataset=True)
        assert create_trainer(dataset, sampler).train().global_step > 0
        trainer = create_trainer(dataset.to_iterable_dataset(3), max_steps=12)
        return trainer.evaluate()["eval_loss"], trainer.train().global_step

    [(expected_loss, _)] = run_on_ranks(1, run_trainers)
    assert run_on_ranks(2, run_trainers) == [(pytest.approx(expected_loss), 12)] * 2


@pytest.mark.parametrize(
    ("save_step", "loader_options"), [(5, {}), (9, {"num_workers": 1, "persistent_workers": True})]
)
def test_shuffled_stream_resumes_from_accelerate_checkpoint(save_step, loader_options, tmp_path):
    def read_epochs(rank, resume):
        dataset = datasets.Dataset.from_dict({"index": range(96)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=8)
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(rankwise.DataLoader(dataset, 4, **loader_options))
        if resume:
            accelerator.load_state(tmp_path)
            return [[accelerator.gather_for_metrics(batch["index"]).tolist() for batch in loader] for _ in range(3)]
        steps = [accelerator.gather_for_metrics(batch["index"]).tolist() for batch in islice(loader, save_step)]
        accelerator.save_state(tmp_path)
        return steps

    first_steps, epochs = run_on_ranks(2, read_epochs, False)[0], run_on_ranks(2, read_epochs, True)[0]
    assert list(map(len, epochs)) == [12 - save_step, 12, 12]
    assert sorted(chain(*first_steps, *epochs[0])) == sorted(chain(*epochs[1])) == list(range(96))
    assert epochs[1] != epochs[2]


def test_samplers_accept_lengths_and_labels_from_dataset_columns():
    dataset = datasets.Dataset.from_dict({"length": [5, 1, 3, 2], "label": ["a", "b", "a", "a"]}).select([3, 1, 0])
    assert rankwise.TokenBatchSampler(dataset["length"], 9).lengths.tolist() == [2, 1, 5]
    assert rankwise.WeightedSampler.from_labels(dataset.select_columns("label")).weights.tolist() == [0.5, 1, 0.5]
    transformed_dataset = dataset.with_transform(lambda rows: {"length": [2 * length for length in rows["length"]]})
    assert rankwise.TokenBatchSampler(transformed_dataset["length"], 10).lengths.tolist() == [4, 2, 10]


def test_sampler_wrapper_shards_shuffled_iterable_dataset():
    def read_indices(rank):
        dataset = datasets.Dataset.from_dict({"index": range(40)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=8)
        return [row["index"] for row in rankwise.DistributedSamplerWrapper(dataset)]

    assert sorted(chain(*run_on_ranks(2, read_indices))) == list(range(40))
