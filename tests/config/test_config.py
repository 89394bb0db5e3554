"""Config files, values of settings, and how the sources of settings are merged."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import outpace
from helpers import ENVS, latest, same_arrays
from outpace import UsageError
from outpace.config import files, stored
from outpace.config.schema import parse
from outpace.training.user_settings import merge_settings

TEXT = "# café\nlearning_rate: 3e-4\nsteps: 5.0e4\nhidden: [32, 32]\nenv_args:\n  wind: 1e-2\n"
MEANING = {"learning_rate": 3e-4, "steps": 50_000, "hidden": (32, 32), "env_args": {"wind": 0.01}}
SAVED_AS = {
    "plain": TEXT.encode(),
    "bom-crlf": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_a_config_can_be_utf_8_or_utf_16(data):
    Path("config.yaml").write_bytes(data)
    assert stored.read(Path("config.yaml")) == MEANING


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("cp1252"), "0xe9 at position 5. Save the file as UTF-8"),
        (TEXT.encode("utf-16-le"), "Save the file as UTF-8"),
        (TEXT.replace("  ", "\t").encode(), "line 6.*Use spaces, not tabs"),
        (TEXT.replace("  ", "\xa0\xa0").encode(), "line 6.*no-break space"),
        (TEXT.replace("steps: ", "steps:\xa0").encode(), "line 3.*no-break space"),
    ],
)
def test_other_encodings_and_spaces_are_refused_with_the_fix(data, message):
    Path("config.yaml").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        stored.read(Path("config.yaml"))


@pytest.mark.parametrize(
    ("version", "env", "limit"),
    [(1, "CartPole-v1", -1), (1, "mine:Env", None), (2, "CartPole-v1", None)],
)
def test_a_stored_config_keeps_the_time_limit_that_it_meant(version, env, limit):
    text = f"format: {version}\nenv: {env}\nenv_args: {{max_episode_steps: null}}"
    Path("config.yaml").write_text(text)
    assert stored.read(Path("config.yaml"))["env_args"] == {"max_episode_steps": limit}


def test_a_first_release_config_with_a_huge_minibatch_opens():
    Path("config.yaml").write_text("format: 1\nminibatch: 10000000")
    assert stored.read(Path("config.yaml"))["minibatch"] == 10**6


def test_quoted_text_keeps_its_tabs_and_no_break_spaces():
    Path("config.yaml").write_bytes("env_args: {text: 'a:\tb\xa0#'}  # \xa0".encode())
    assert stored.read(Path("config.yaml")) == {"env_args": {"text": "a:\tb\xa0#"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma: 0.9\ngamma: 0.8", "line 2.*set twice"),
        ("gama: 0.9", "'gama' in .*config.yaml. Did you mean 'gamma'"),
        ("env_args:\n  a: 1\n\tb: 2", "line 3.*not tabs"),
        ("gamma:0.9", "key: value"),
        ("hidden: [1,\nclip: }", "line 2"),
        ("learning_rate: 0,001", "must be a number"),
        ("steps: 50,000", "whole number"),
        ("format: 3", "Upgrade"),
        ("seed: 1\ngamma:0.9\nclip: 1", "line 2.*a space after the colon"),
        ("seed: 1\n---\n", "a single document.*Remove the line of dashes"),
        ('env: "C:\\Users\\env.py:Boat"', "single quotes"),
        ("!ArenaConfig\narenas: {}", "--env-arg arena=FILE"),
        ("n_steps: 128", "all envs together"),
        ("buffer_size: 1M", "for SAC and Rainbow 'replay_size'"),
        ("behaviours: {}", "spells it 'behaviors'"),
        ("algo: DQN", "nearest is --algo rainbow"),
        ("env: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_wrong_config_says_where_and_why(text, message):
    Path("config.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        stored.read(Path("config.yaml"))


@pytest.mark.parametrize(
    ("key", "meaning", "spellings"),
    [
        ("steps", 50_000, ["50000", "5.0e4", "50k", "50K", "0.05M", "50_000", 5e4]),
        ("steps", 1100, ["1.1k"]),
        ("steps", 2_000_000, ["2M", "2,000,000"]),
        ("time", 90, ["90s", "1.5m", "1m30s", "1 min 30 s", "0:01:30", 90]),
        ("hidden", (64, 32), ["64,32", "[64, 32]", "64x32", [64, 32]]),
        ("image_size", (84, 84), [84, "84x84", [84, 84]]),
        ("normalize", False, ["false", "No", "off", 0, False]),
        ("checkpoint_every", "120s", ["2m", "120s", "2min"]),
        ("checkpoint_every", 2_000_000, ["2M", 2e6]),
    ],
)
def test_values_are_read_as_people_write_them(key, meaning, spellings):
    assert [parse({key: spelling})[key] for spelling in spellings] == [meaning] * len(spellings)


@pytest.mark.parametrize(
    "value", [0, -5, 1.5, "k", "", "nan", "inf", "1e999999999", True, [1], "5 0"]
)
def test_what_is_not_a_count_is_refused(value):
    with pytest.raises(UsageError, match="steps must be a whole number"):
        parse({"steps": value})


def test_env_arguments_get_types_and_text_stays_text():
    meanings = {
        "3e-4": 3e-4,
        "7": 7,
        "true": True,
        "None": None,
        "[1, 2]": [1, 2],
        "(1, 2)": (1, 2),
        "'7'": "7",
        "False": False,
        "[None, 1]": [None, 1],
        "[x, 1e-2, no]": ["x", 0.01, "no"],
        "[64x64,256x256]": ["64x64", "256x256"],
        "{wind: 0.02}": {"wind": 0.02},
        '{"a":1, "b":"(c)"}': {"a": 1, "b": "(c)"},
        "{'goals': [(1,2), (-3,)], 'on': True}": {"goals": [(1, 2), (-3,)], "on": True},
    }
    meanings |= {
        text: text
        for text in ("007", "off", "no", "12:30", "a: b", "1 #3", "x=y", "", "2024-01-02", "*")
    }
    assert repr({text: files.pairs([f"k={text}"], "")["k"] for text in meanings}) == repr(meanings)
    for unclear in ("k={a:1}", "k=[1,2", "k={1, 2}", "k=(1, 2"):
        with pytest.raises(UsageError, match="Write a list as"):
            files.pairs([unclear], "")


plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("0e.-:\t\xa0é #\nno"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a1"), inner, max_size=3),
)


@given(plain_data)
def test_what_is_written_reads_back_the_same(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    path.write_text(files.dump({"value": value, "pair": ("3e-4", value)}), encoding="utf-8")
    assert files.read(path) == {"value": value, "pair": ("3e-4", value)}


def test_options_win_over_set_which_wins_over_the_file():
    Path("c.yaml").write_text("gamma: 0.1\nclip: 0.1\nepochs: 1\nenv_args: {reward: 2, delay: 9}")
    sets = ["clip=0.3", "epochs=2"]
    merged = merge_settings("c.yaml", sets, ["delay=0"], {"epochs": 3})
    assert merged == {"gamma": 0.1, "clip": 0.3, "epochs": 3, "env_args": {"reward": 2, "delay": 0}}


def test_a_given_limit_replaces_all_limits_in_the_file():
    Path("c.yaml").write_text("time: 1s\nuntil_return: 5")
    assert merge_settings("c.yaml", None, None, {"steps": 9}) == {"steps": 9}


def test_an_empty_config_gets_a_warning(caplog):
    Path("c.yaml").write_text("# gamma: 0.9\n")
    assert merge_settings("c.yaml", None, None, {}) == {}
    assert "c.yaml holds no settings" in caplog.text


def test_a_runs_config_has_every_setting_and_reruns_it_exactly(train):
    first = train(f"{ENVS}:Anything", steps=600, seed=None, frame_stack=2)
    config = first.path / "config.yaml"
    assert list(stored.read(config)) == [setting.key for setting in outpace.settings("ppo")]
    again = train(None, config=config, seed=None)
    assert same_arrays(latest(first).snapshot.weights, latest(again).snapshot.weights)


@pytest.mark.parametrize("nested", ["[" * 5000 + "]" * 5000, "{a: " * 5000], ids=["lists", "maps"])
def test_deep_nesting_is_refused_with_the_limit(train, nested):
    Path("deep.yaml").write_text(f"env_args:\n  a: {nested}")
    for source in ({"config": "deep.yaml"}, {"env_arg": [f"a={nested}"]}):
        with pytest.raises(UsageError, match="100 deep"):
            train("CartPole-v1", **source)


@pytest.mark.parametrize(
    "key",
    [
        *("n_step", "update_ratio", "minibatch", "epochs", "envs", "workers", "action_repeat"),
        *("frame_stack", "image_size", "max_agents", "memory_size", "eval_episodes"),
    ],
)
def test_a_huge_setting_is_refused_with_its_limit(key):
    with pytest.raises(UsageError, match=rf"{key} must be .* to [\d,]+"):
        outpace.train("no-such-env", **{key: 1e9})
