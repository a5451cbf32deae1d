import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close

from pipeline.errors import PipelineError
from pipeline.text.sentences import SentenceEncoder, load_sentence_encoder
from tests.pretrained.support import CPU, EXACT, TEXTS, change, original
from tests.support import checkpoints as tiny


def encoder_of(folder):
    config, weights = load_sentence_encoder(str(folder))
    return SentenceEncoder(json.loads(json.dumps(config)), weights, CPU)


def states_of(folder, texts):
    model, split = original(folder), tiny.tokenizer()
    return [model(torch.tensor([split.encode(text).ids]))[0][0] for text in texts]


@pytest.fixture
def bert(folders, tmp_path):
    return shutil.copytree(folders["bert"], tmp_path / "bert")


def with_modules(folder, **modules):
    """As sentence-transformers saves them."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


@pytest.mark.parametrize("kind", ["Bert", "MPNet", "Roberta"])
def test_a_plain_model_gives_the_mean_of_its_states(tmp_path, kind):
    ours = encoder_of(tiny.make_sentence_encoder(tmp_path, kind=kind))
    expected = torch.stack([states.mean(0) for states in states_of(tmp_path, TEXTS)])
    assert_close(ours(TEXTS * 200)[-len(TEXTS) :], expected, **EXACT)
    assert ours(["very long " * 500]).isfinite().all()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": ["max", "mean"]}, lambda x: torch.cat([x.amax(0), x.mean(0)])),
        (
            {"pooling_mode_weightedmean_tokens": True},
            lambda x: sum((n + 1) * row for n, row in enumerate(x)) / sum(range(len(x) + 1)),
        ),
    ],
)
def test_its_own_pooling_is_followed(bert, pooling, pool):
    ours = encoder_of(with_modules(bert, Pooling=pooling, Normalize={}))
    assert_close(ours(TEXTS), torch.stack([pool(x) for x in states_of(bert, TEXTS)]), **EXACT)


def test_its_prompt_and_dense_layer_are_followed(bert):
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    with_modules(bert, Pooling={"include_prompt": False}, Dense=dense)
    layer = torch.nn.Linear(tiny.CHANNELS, 5).requires_grad_(False)
    save_file(layer.state_dict(prefix="linear."), bert / "Dense/model.safetensors")
    usage = {"prompts": {"query": "what is "}, "default_prompt_name": "query"}
    (bert / "config_sentence_transformers.json").write_text(json.dumps(usage))
    states = states_of(bert, [f"what is {text}" for text in TEXTS])
    expected = torch.stack([layer(x[3:].mean(0)).tanh() for x in states])
    assert_close(encoder_of(bert)(TEXTS), expected, **EXACT)


def test_a_list_of_words_stands_in_for_tokenizer_json(bert, folders):
    (bert / "tokenizer.json").unlink()
    (bert / "vocab.txt").write_text("\n".join(tiny.TOKENS))
    change(bert / "tokenizer_config.json", tokenizer_class="BertTokenizer", mask_token="[UNK]")
    assert_close(encoder_of(bert)(TEXTS), encoder_of(folders["bert"])(TEXTS))


def test_what_cannot_be_followed_is_refused(bert, folders):
    with pytest.raises(PipelineError, match="no sentence encoder"):
        encoder_of(folders["clip"])
    with pytest.raises(PipelineError, match="module of type LSTM"):
        encoder_of(with_modules(bert, LSTM={}))


@pytest.fixture(scope="module")
def sentences(folders):
    return encoder_of(folders["bert"])


@settings(max_examples=20)
@given(st.lists(st.text(st.characters(), max_size=60), min_size=1, max_size=20))
def test_a_sentence_does_not_depend_on_its_batch(sentences, texts):
    assert_close(sentences(texts)[-1], sentences(texts[-1:])[0], **EXACT)


def test_a_folder_without_its_poolings_settings_is_refused(bert):
    shutil.rmtree(with_modules(bert, Pooling={"pooling_mode": "cls"}) / "Pooling")
    with pytest.raises(PipelineError, match="lacks Pooling/config"):
        encoder_of(bert)


def test_texts_are_put_in_lower_case_if_the_checkpoint_says_so(bert):
    change(bert / "tokenizer.json", normalizer=None)
    assert not torch.allclose(*encoder_of(bert)(["Red", "red"]), **EXACT)
    (bert / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert_close(*encoder_of(bert)(["Red", "red"]), **EXACT)
