import pytest
import transformers

from tests import tiny
from trainloop import UsageError


def test_an_encoder_and_an_encoder_decoder_are_refused_by_name(runs, model_folder, tmp_path, command):
    transformers.BartConfig(vocab_size=tiny.VOCAB).save_pretrained(tmp_path / "bart")
    tiny.tokenizer().save_pretrained(tmp_path / "bart")
    for folder, message in [(model_folder("bert"), "(bert) is not causal"), (tmp_path / "bart", "encoder-decoder")]:
        for words in (["check", *runs.flags(model_name=folder)], ["generate", folder, "--prompt", "a"]):
            assert message in command(*words, status=2)


@pytest.mark.no_shortcuts
def test_a_decoder_whose_config_lets_it_look_ahead_is_caught_by_running_it(runs, model_folder):
    with pytest.raises(UsageError, match="is not causal"):
        runs.train(model_name=model_folder(is_causal=False))


def test_bert_as_a_decoder_trains(runs, tmp_path):
    config = tiny.model("bert").config
    config.is_decoder = True
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "decoder")
    tiny.tokenizer().save_pretrained(tmp_path / "decoder")
    assert runs.train(model_name=tmp_path / "decoder", as_test=True).summary["steps"] == 1
