"""Tiny random models, and the pieces of a run built around them."""

import asyncio
import dataclasses
import json
import random

import numpy as np
import tokenizers
import torch
import transformers

import naive
import rollwise
from rollwise.algorithms.policy_loss import policy_loss
from rollwise.checkpoints import manifests
from rollwise.checkpoints.record import Record
from rollwise.config import from_dotted
from rollwise.device import accelerator
from rollwise.engines.embedded.engine import EmbeddedEngine, frozen_copy
from rollwise.learner.distillation import Teacher
from rollwise.learner.learner import Learner
from rollwise.learner.mesh import SINGLE_RANK
from rollwise.learner.micro_batches import MicroBatch, micro_batches
from rollwise.learner.objective import Objective
from rollwise.learner.saving import Saver
from rollwise.learner.totals import Totals
from rollwise.model.lora import Adapters
from rollwise.model.packing import Pack
from rollwise.model.policy import Policy
from rollwise.model.precision import cast_parameters
from rollwise.model.support import probe_support
from rollwise.records import Group, Prompt, Sample
from rollwise.session.step import Step

VOCABULARY = 96
BOS, EOS, END_OF_TURN = 1, 2, 3
SPECIAL = ["<unk>", "<bos>", "<eos>", "<end>", "<user>", "<system>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if think %} w9{% endif %}{% endif %}"
)
WINDOW = 6

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ARCHITECTURES = {
    "llama": {"attention_dropout": 0.5},
    "qwen2": {"hidden_size": 48, "num_attention_heads": 6, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": {
        "head_dim": 16,
        "query_pre_attn_scalar": 4,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {"n_inner": 64},
    "qwen3_moe": {"head_dim": 16, **_EXPERTS},
    "qwen3_next": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "shared_expert_intermediate_size": 32,
        **_EXPERTS,
    },
}


def model(architecture="qwen3", seed=0, **changes):
    """Its weights are large, so that attention is sharp and a mistake in it shows."""
    settings = _COMMON | ARCHITECTURES.get(architecture, {}) | changes
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in made.parameters():
            spread = 1.2 / config.hidden_size**0.5 if parameter.ndim > 1 else 0.1
            parameter += spread * torch.randn_like(parameter)
    return made.eval()


def tokenizer(adds_bos=False, template=TEMPLATE):
    words = SPECIAL + [f"w{i}" for i in range(len(SPECIAL), VOCABULARY)]
    levels = tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>")
    backend = tokenizers.Tokenizer(levels)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", BOS)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def save(folder, architecture="qwen3", **changes):
    model(architecture, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def manifest(step):
    return {"format": manifests.FORMAT, "step": step, "run": dataclasses.asdict(Record({}, {}, {}))}


def write_checkpoint(folder, state, step):
    saver = Saver()
    saver.save(folder, state, manifest(step))
    saver.wait()


def write_prompts(path, count=12):
    rng = random.Random(0)
    texts = (" ".join(f"w{rng.randrange(10, 90)}" for _ in range(3 + i % 4)) for i in range(count))
    return write_rows(path, [{"prompt": text, "answer": "w50"} for text in texts])


def low_words(response):
    """A reward that a tiny model can learn: the share of its words below w30."""
    words = response.split()
    return sum(int(word[1:]) < 30 for word in words) / max(1, len(words))


def config(settings=None):
    base = {"model": "unused", "reward": "math", "data.train": "unused", "trainer.device": "cpu"}
    return from_dotted(base | {"rollout.prompts": 4, "rollout.max_tokens": 24} | (settings or {}))


device = accelerator.for_run


def sampled_under(run, groups):
    """Made-up samples count as drawn with the run's settings."""
    for sample in (sample for group in groups for sample in group.samples):
        sample.sampling = sample.sampling or run.rollout.sampling
    return groups


def new_step(run, version=0, ranks=1):
    return Step(run.algorithm, run.rollout.max_tokens, ranks, version)


def backward(a_learner, run, groups, version=0, mesh=SINGLE_RANK, step=None):
    """One `forward_backward` on this rank, as a session would direct it. Returns the metrics.

    Calls that are given the same `step` add up.
    """
    step = step or new_step(run, version, mesh.size)
    batch = step.batches_to_train(sampled_under(run, groups))[mesh.rank]
    step.record(groups, [Totals.of(mesh.gather(a_learner.forward_backward(batch)))])
    return step.metrics()


class DrivenLearner(Learner):
    """A learner that takes groups, with no session, engine or files around it."""

    def __init__(self, made, run, mesh, teachers):
        support = probe_support(made, run.trainer.fast_path)
        adapters = Adapters(made, run.lora, run.seed) if run.lora else None
        policy = Policy(made, support, device(run), run.trainer.router_replay)
        sections = {name: getattr(run, name) for name in ("algorithm", "optim", "trainer")}
        super().__init__(policy, adapters, teachers, device(run), mesh, **sections, longest=64)
        self.run = run

    def backward(self, groups, version=0, step=None):
        return backward(self, self.run, groups, version, self._mesh, step)

    def train(self, groups, step):
        metrics = self.backward(groups, step - 1)
        return metrics | {"grad_norm": self.optim_step(self.run.optim.lr)}


def learner(made, settings=None, mesh=SINGLE_RANK, teachers=None):
    run = config(settings)
    return DrivenLearner(made.to(device(run).device), run, mesh, teachers or {})


def session(model, settings=None):
    base = {"model": model, "trainer.device": "cpu", "grading.workers": 0, "optim.lr": 1e-2}
    sizes = {"rollout.samples": 4, "rollout.max_tokens": 8, "data.max_prompt_tokens": 64}
    return rollwise.Session(from_dotted(base | sizes | (settings or {})))


def learner_of(a_session):
    return a_session.internal.runtime.workers.worker.learner


def before_each_update(monkeypatch, function):
    """Have `function(groups, step)` called whenever a session is about to train."""

    def forward_backward(self, groups, original=rollwise.Session.forward_backward):
        function(groups, self.step + 1)
        return original(self, groups)

    monkeypatch.setattr(rollwise.Session, "forward_backward", forward_backward)


def engine(made, settings=None, eos_ids=(EOS,), longest_prompt=200, caches_prefixes=False):
    run = config(settings)
    made = made.to(device(run).device)
    fit = probe_support(made, run.trainer.fast_path)
    copy = frozen_copy(made, device(run))
    built = EmbeddedEngine(
        copy,
        fit,
        tokenizer(),
        eos_ids,
        device(run),
        run.rollout,
        longest_prompt=longest_prompt,
        memory=run.engine.memory,
        replays_routes=run.trainer.router_replay,
        caches_prefixes=caches_prefixes,
    )
    built.default_sampling = run.rollout.sampling  # for `generate`, below
    return built


def examples(groups, settings=None):
    run = config(settings)
    return new_step(run).batches_to_train(sampled_under(run, groups))[0].examples


def micro_batch(groups, settings=None):
    """With every sample, even those that have no advantage."""
    return MicroBatch(examples(groups, (settings or {}) | {"algorithm.entropy_bonus": 1}))


def objective(batch, settings=None):
    run = config(settings)
    return Objective(batch, run.algorithm, policy_loss(run.algorithm), device(run), {})


def train(settings):
    return rollwise.train(from_dotted(settings))


def prompt(length, seed=0):
    rng = random.Random(seed * 1000 + length)
    return Prompt("", [rng.randrange(len(SPECIAL), VOCABULARY) for _ in range(length)])


def generate(an_engine, prompt_lengths, samples=4, max_tokens=24, temperature=1.0, seed=0):
    sampling = dataclasses.replace(
        an_engine.default_sampling, max_tokens=max_tokens, temperature=temperature
    )
    groups = [
        Group(prompt(length), [Sample(seed + 100 * place + i) for i in range(samples)])
        for place, length in enumerate(prompt_lengths)
    ]

    async def run():
        await asyncio.gather(
            *(an_engine.generate(g.prompt.token_ids, g.samples, sampling) for g in groups)
        )

    asyncio.run(run())
    return groups


def made_up_groups(shapes, seed=0, version=0):
    """Groups of random tokens, from (prompt length, response lengths) pairs."""
    rng = random.Random(seed)
    groups = []
    for prompt_length, lengths in shapes:
        seeds = range(100 * len(groups), 100 * len(groups) + len(lengths))
        samples = [Sample(seed, advantage=rng.gauss(0, 1)) for seed in seeds]
        for sample, length in zip(samples, lengths, strict=True):
            tokens = [rng.randrange(VOCABULARY) for _ in range(length)]
            sample.extend(tokens, [rng.uniform(-6, -4) for _ in tokens], version)
        groups.append(Group(prompt(prompt_length, seed), samples))
    return groups


def token_ids(groups):
    return [sample.token_ids for group in groups for sample in group.samples]


def guide(made, settings, name="teacher", run_settings=None):
    """A local teacher, for `learner.teachers`."""
    run = config(
        {"teacher.model": "unused"}
        | {f"teacher.{k}": v for k, v in settings.items()}
        | (run_settings or {})
    )
    made = made.to(device(run).device).requires_grad_(False)
    policy = Policy(made, probe_support(made), device(run))
    cast_parameters(made, device(run).dtype)
    return Teacher(name, run.teacher, VOCABULARY, policy)


def taught(groups, *names):
    for group in groups:
        group.teachers = names or ("teacher",)
    return groups


def save_swapped(folder):
    """A model whose tokenizer has two ids the other way round."""
    path = save(folder) / "tokenizer.json"
    content = json.loads(path.read_text())
    content["model"]["vocab"] |= {"w20": 70, "w70": 20}
    path.write_text(json.dumps(content))
    return folder


@torch.no_grad()
def perturb_routers(made):
    torch.manual_seed(1)
    for name, parameter in made.named_parameters():
        if name.endswith(".gate.weight"):
            parameter += 0.2 * parameter.std() * torch.randn_like(parameter)


def gap_and_strays(a_learner, groups):
    """The logprob_gap, and how often a token went to other experts than the sampler's."""
    a_learner.backward(groups, version=0)  # which plans its memory, with a pass of its own
    with naive.experts_used(a_learner.policy.model) as used:
        gap = a_learner.backward(groups, version=0)["logprob_gap"]
    repeats = 1 + a_learner.plan.recompute
    split = micro_batches(examples(groups), a_learner.plan.tokens)
    batches = [Pack.of(batch.trees).routes for batch in split]
    expected = np.sort(np.concatenate([routes for routes in batches for _ in range(repeats)]))
    strays = (np.sort(np.concatenate(calls)) != expected[:, i] for i, calls in used.items())
    return gap, sum(int(differs.any(-1).sum()) for differs in strays)
