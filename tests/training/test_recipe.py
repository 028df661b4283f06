import pytest

from edgefsl.config_files import read_toml
from edgefsl.errors import InputError
from edgefsl.training.methods import METHODS
from edgefsl.training.recipe import parse_recipe, parse_setting

MINIMAL_RECIPE = '[data]\npath = "photos"\n[method]\nname = "maml"\n'


def parse_recipe_text(tmp_path, text, **overrides):
    (tmp_path / "recipe.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_recipe(read_toml(tmp_path / "recipe.toml"), tmp_path / "recipe.toml", overrides)


def test_paths_start_at_the_recipe_and_options_win(tmp_path):
    recipe = parse_recipe_text(tmp_path, MINIMAL_RECIPE + "inner_steps = 2", **{"method.inner_steps": 3})
    assert (recipe.data.path, recipe.method.inner_steps) == (str(tmp_path / "photos"), 3)
    assert recipe.strip_directories().data.path == "photos"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert parse_recipe_text(tmp_path, MINIMAL_RECIPE.replace("\n", "\r\n").encode("utf-8-sig")) == parse_recipe_text(
        tmp_path, MINIMAL_RECIPE
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_RECIPE + "[episodes]\nstep = 5", r"unknown key episodes\.step\. Did you mean steps\?"),
        (MINIMAL_RECIPE + "[augment]\ncolor = 0.1", r"unknown key augment\.color\. Did you mean colour\?"),
        (MINIMAL_RECIPE + "margin = 0.2", r"unknown key method\.margin\. Known: .*inner_lr"),
        (MINIMAL_RECIPE + "[pretraining]\nsteps = 1", r"unknown key pretraining\. Did you mean pretrain\?"),
        (MINIMAL_RECIPE + "[episodes]\nways = 1", r"episodes\.ways is 1, but .* 2"),
        (MINIMAL_RECIPE + "[episodes]\nlr = nan", r"episodes\.lr is nan"),
        (MINIMAL_RECIPE + 'inner_steps = "five"', r"method\.inner_steps is 'five'"),
        (MINIMAL_RECIPE + "[episodes]\ntrain_norm = true", "train_norm must be false for maml"),
        (MINIMAL_RECIPE + '[backbone]\nname = "conv4"\npretrained = true', "is for timm models"),
        (MINIMAL_RECIPE + '[backbone]\nname = "resnet18"\nwidth = 8', r"backbone\.width is for conv4 and resnet12"),
        (MINIMAL_RECIPE.replace("maml", "baseline") + "[episodes]\nsteps = 5", "only pretrained"),
        (MINIMAL_RECIPE.replace("maml", "reptile"), "unknown method 'reptile'.*proto-graph"),
        ('[data]\npath = "photos"', r"method\.name is missing"),
        ('[method]\nname = "maml"', r"data\.path is missing"),
        ('method = "maml"\n[data]\npath = "photos"', r"write \[method\]"),
        ('backbone = "conv4"\n' + MINIMAL_RECIPE, r"write \[backbone\]"),
        ("[data\n", "not valid TOML.*line 1"),
        (MINIMAL_RECIPE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_invalid_recipe_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_recipe_text(tmp_path, text)


def test_defaults_follow_the_backbone(tmp_path):
    timm, scratch = (
        parse_recipe_text(tmp_path, MINIMAL_RECIPE),
        parse_recipe_text(tmp_path, MINIMAL_RECIPE, **{"backbone.name": "conv4"}),
    )
    from_checkpoint = parse_recipe_text(tmp_path, MINIMAL_RECIPE, **{"backbone.checkpoint": "other.safetensors"})
    assert [recipe.backbone.pretrained for recipe in (timm, scratch, from_checkpoint)] == [True, False, False]
    assert scratch.pretrain.steps > timm.pretrain.steps == from_checkpoint.pretrain.steps == 0
    assert scratch.episodes.lr > timm.episodes.lr
    assert scratch.data.size == 84


@pytest.mark.parametrize("name", METHODS)
def test_a_stored_recipe_reads_back_unchanged(name):
    recipe = parse_recipe({}, None, {"method.name": name, "data.path": "photos"})
    assert type(recipe).model_validate(recipe.model_dump(by_alias=True)).model_dump() == recipe.model_dump()


def test_settings_are_toml_or_bare_words():
    settings = ["a=1e-3", "b = [3, 4]", "c=true", "d=semi-hard"]
    assert dict(map(parse_setting, settings)) == {"a": 0.001, "b": [3, 4], "c": True, "d": "semi-hard"}
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_setting("steps")
