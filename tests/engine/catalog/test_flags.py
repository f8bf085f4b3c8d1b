"""Every flag and key, against the engine's own parser and loader."""

from functools import cache

import pytest

from e2e.engine.install import CHOSEN
from omni_operator.api.problems import InvalidSpecError
from omni_operator.catalog.flags import flag_values, read_flags
from omni_operator.catalog.load import load_catalog, using_engine
from omni_operator.catalog.profile import load_profile
from omni_operator.resolve.engine_keys import OWNED_KEYS
from omni_operator.resolve.server_args import OWNED_FLAGS, bad_value
from tests.support.deploy_files import plan_in, rendered
from tests.support.engine_loader import (
    EngineRefusalError,
    checkpoints,
    in_pods,
    loaded,
    parsed,
    parsers,
    stage_differences,
)
from tests.support.resolving import resolved

PROFILES = ["qwen3_tts", "qwen3_omni_moe", "diffusion", pytest.param("glm_image", marks=pytest.mark.soak)]
ACTIONS = [action for action in parsers()[1]._actions if action.option_strings and action.dest != "help"]
# The first that the parser takes is a flag's sample.
WORDS = ["3", "{}", '{"image": 2}', "word", "a=/b"]
# For flags whose values only the loader checks.
SAMPLES = {
    "additional_config": '{"a": 1}',
    "attention_backend": "FLASH_ATTN",
    "cache_backend": "tea_cache",
    "chat_template": "{{ messages }}",
    "compilation_config": '{"cudagraph_mode": "NONE", "custom_ops": ["none"]}',
    "default_sampling_params": '{"0": {"seed": 3}}',
    "diffusion_attention_backend": "TORCH_SDPA",
    "diffusion_quantization_config": '{"method": "fp8"}',
    "hf_overrides": '{"a": 1}',
    "kv_transfer_config": '{"engine_id": "a"}',
    "limit_mm_per_prompt": '{"image": 2}',
    "max_num_batched_tokens": "32k",
    "quantization": "fp8",
    "quantization_config": '{"ignore": ["lm_head"]}',
    "weight_transfer_config": '{"backend": "nccl"}',
}
UNSTREAMED = ", with spec.streaming: false"
MISTYPED = ["", "0", "-1", "1.5", "4k", "1.5K", "auto", "None", "true", "image=4", "[1]", "{a: 1}", "{}"]


@pytest.fixture(autouse=True)
def _reads_the_installed_engines_catalog():
    with using_engine(CHOSEN.version):
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return checkpoints(tmp_path_factory.mktemp("model"))


def takes(words):
    try:
        parsed(["serve", "model", *words])
    except EngineRefusalError:
        return False
    return True


@cache
def sample_flags():
    samples = []
    for action in ACTIONS:
        flag = action.option_strings[0]
        if action.nargs == 0:
            samples += [(action.dest, [one]) for one in action.option_strings if one.startswith("--")]
            continue
        choices = [str(one) for one in action.choices or () if one not in (None, "None", action.default)]
        words = [SAMPLES[action.dest]] if action.dest in SAMPLES else [*sorted(choices), *WORDS]
        samples.append((action.dest, [flag, next((one for one in words if takes([flag, one])), words[0])]))
    return samples


def attempt(load, *arguments):
    try:
        return load(*arguments), None
    except EngineRefusalError as error:
        return None, str(error)[:300]


def verdict(spec):
    """The warnings, and the problems."""
    try:
        return resolved(**spec, engineVersion=CHOSEN.version.value).warnings, ()
    except InvalidSpecError as error:
        return (), error.problems


def pods_of(spec, folder):
    stages = [{"name": name, **entry} for name, entry in spec.get("stages", {}).items()]
    return in_pods(plan_in(rendered(spec | {"stages": stages})), folder)


def flag_faults(name, words, base, baseline, folder):
    spec = base | {"server": {"args": words}}
    warnings, problems = verdict(spec)
    if name in OWNED_FLAGS:
        yield from [] if problems else ["is the operator's, and passes"]
        return
    bare, bare_refusal = attempt(loaded, ["serve", base["model"], "--omni", *words])
    if problems:
        yield from [] if bare_refusal else [f"is refused, and the engine takes it: {problems[0]}"]
        return
    ours, refusal = attempt(pods_of, spec, folder)
    if refusal:
        yield from [] if any("stops the engine" in one for one in warnings) else [f"passes: {refusal}"]
    elif not warnings:
        yield from [bare_refusal] if bare_refusal else stage_differences(ours, bare)
    elif "reaches only" in warnings[0] and warnings[0].endswith("Remove it."):
        # No stage key can stand for this flag, so there is no cure to try.
        yield from [] if load_catalog().flags[name].key is None else ["has a key that the cure does not name"]
    elif "reaches only" in warnings[0] and not any("is above the GPUs" in one for one in warnings):
        key = warnings[0].partition("Set ")[2].split()[0]
        value = flag_values(read_flags(words))[name]
        readers, unstreamed, _ = warnings[0].rpartition(" for ")[2][:-1].partition(UNSTREAMED)
        cured = base | {"stages": {stage: {"engine": {key: value}} for stage in readers.split(", ")}}
        if unstreamed:
            cured["streaming"] = False
            bare = loaded(["serve", base["model"], "--omni", "--no-async-chunk", *words])
        warnings, problems = verdict(cured)
        # The key of a KV transfer always gets a reminder of its addresses.
        yield from (f"its cure: {one}" for one in (*problems, *warnings) if "its addresses" not in str(one))
        yield from stage_differences(pods_of(cured, folder), bare)
    elif "does nothing for" in warnings[0]:
        yield from stage_differences(bare, baseline)


@pytest.mark.parametrize("profile", PROFILES)
def test_every_flag_is_delivered_as_by_the_bare_engine_or_named(profile, models, tmp_path):
    base = {"model": models[profile], "profile": profile}
    baseline = loaded(["serve", base["model"], "--omni"])
    assert stage_differences(pods_of(base, tmp_path), baseline) == []

    faults = [
        f"{' '.join(words)}: {fault}"
        for name, words in sample_flags()
        for fault in flag_faults(name, words, base, baseline, tmp_path)
    ]

    assert {name for name, _ in sample_flags()} == load_catalog().flags.keys() - {"help"}
    assert not faults, "\n".join(faults)


def test_a_value_is_refused_exactly_when_the_parser_refuses_it():
    faults = []
    # The parser's answer depends only on these, so one flag stands for all that share them.
    kinds = {(str(action.type), action.nargs, bool(action.choices)): action for action in ACTIONS}
    for action in kinds.values():
        for word in MISTYPED if action.dest not in OWNED_FLAGS else ():
            words = [f"{action.option_strings[0]}={word}"]
            [stated] = read_flags(words)
            is_refused = bool(stated.fault or bad_value(stated, None))
            if is_refused == takes(words) and not (is_refused and attempt(loaded, ["serve", "m", *words])[1]):
                faults.append(f"{words[0]}: {'refused' if is_refused else 'passes'}")
    assert not faults, "\n".join(faults)


def key_sample(key, kind, limits):
    if kind == "any" and limits and limits.types == {"number"}:
        return 1
    by_type = {"bool": True, "int": 3, "float": 0.25, "str": "word", "dict": {}}
    flag = next((words for name, words in sample_flags() if name == key), None)
    if (
        flag
        and (value := flag_values(read_flags(flag)).get(key)) is not None
        and key != "default_sampling_params"
    ):
        return value
    return limits.choices[0] if limits and limits.choices else by_type.get(kind, "word")


@pytest.mark.parametrize(
    "profile", ["qwen3_tts", "diffusion", pytest.param("glm_image", marks=pytest.mark.soak)]
)
def test_the_loader_takes_every_key_that_passes(profile, models, tmp_path):
    name, stage = list(load_profile(profile).stages.items())[-1]
    keys = load_catalog().stage_keys(stage.topology.kind)
    faults, passed = [], 0
    for key in sorted(keys.types.keys() - OWNED_KEYS.keys()):
        engine = {key: key_sample(key, keys.types[key], keys.limits.get(key))}
        spec = {"model": models[profile], "profile": profile, "stages": {name: {"engine": engine}}}
        if verdict(spec) == ((), ()):
            passed += 1
            faults += [f"{engine}: {refusal}" for refusal in attempt(pods_of, spec, tmp_path)[1:] if refusal]

    assert not faults, "\n".join(faults)
    assert passed > len(keys.types) / 3
