"""export --to gguf and --to ollama. The slow tests need llama-server, llama-quantize and ollama on the PATH."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

import gguf
import psutil
import pytest
import torch
import transformers

import trainloop
from tests import tiny, tool_chats
from tests.data.test_chats import chat
from tests.export import vocabularies
from tests.export.test_portable import CASES
from tests.runs import LORA, PYTHON, ROOT, environment
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.data.text.conversation import Call, Conversation, make_turn
from trainloop.exports.exported import Export
from trainloop.exports.merging import merge
from trainloop.exports.serving import gguf_file, runtimes, verification
from trainloop.exports.serving.conversion import RUNTIMES
from trainloop.exports.serving.gguf_file import dropped_keys
from trainloop.exports.serving.prompting import Prompting
from trainloop.grading.row_metrics import Case
from trainloop.processes import free_port
from trainloop.tasks.judge import chats, judges, prompts

SYSTEM = 'Say "{{ .Prompt }}" {% raw %}, \\n or """\nÜ'
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": vocabularies.SIZE}
WIDE |= {"max_position_embeddings": 1024, "initializer_range": 0.05}
THINKING = tiny.CHATML + "{% if add_generation_prompt and mood is defined and not mood %}Plain.{% endif %}"
FAMILIES = {
    "llama 3": (
        "llama",
        CASES["llama"],
        lambda: vocabularies.byte_level("llama 3", True, "{{ bos_token }}" + tiny.CHATML),
    ),
    "llama 2": ("llama", {"tie_word_embeddings": True}, vocabularies.sentencepiece),
    "mistral": (
        "mistral",
        {"sliding_window": None},
        lambda: vocabularies.byte_level("tekken", True, vocabularies.INSTRUCT),
    ),
    "qwen 2": ("qwen2", CASES["qwen2"] | {"max_position_embeddings": 1024}, lambda: vocabularies.byte_level("qwen")),
    "qwen 3": ("qwen3", CASES["qwen3"], lambda: vocabularies.byte_level("qwen", chat_template=THINKING)),
    "smollm 3": ("smollm3", {"num_hidden_layers": 4}, lambda: vocabularies.byte_level("llama 3", chat_template=None)),
}
LLAMA_3 = ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
QWEN = ("<|endoftext|>", "<|im_end|>", "<|im_start|>")
PUBLISHED = {
    "llama3_1": ("llama", "llama 3", True, *LLAMA_3),
    "llama3_2": ("llama", "llama 3", True, *LLAMA_3),
    "qwen2_5": ("qwen2", "qwen", False, *QWEN),
    "qwen3": ("qwen3", "qwen", False, *QWEN),
    "mistral_v3": ("mistral", "tekken", True, "<s>", "</s>", "[INST]", "[/INST]"),
    "gemma3": ("llama", "llama 3", True, "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"),
}
for template, (family, kind, *tokens) in PUBLISHED.items():
    shape = {"sliding_window": None} if family == "mistral" else {"max_position_embeddings": 4096}  # room for tools
    FAMILIES[template] = (family, shape, partial(vocabularies.published, kind, template, *tokens))
CONVERTER = shutil.which("convert_hf_to_gguf.py")
TEACHING = {"lr": 3e-3, "max_steps": 30, "num_checkpoints_to_keep": 1, "lora_config": LORA}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}; see docs/architecture.md")


TARGETS = [pytest.param("gguf", marks=needs("llama-server")), pytest.param("ollama", marks=needs("ollama"))]


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folders = {}

    def make(name):
        if name not in folders:
            family, shape, tokenizer = FAMILIES[name]
            folders[name] = tmp_path_factory.mktemp(family)
            model = tiny.model(family, **WIDE | shape)
            for key, parameter in model.named_parameters():  # as they start, biases and norms would hide a mix-up
                if parameter.dim() == 1:
                    parameter.data += 0.2 * torch.randn_like(parameter) * (1 if "norm" in key else 2)
            model.save_pretrained(folders[name])
            tokenizer().save_pretrained(folders[name])
        return str(folders[name])

    return make


def taught(runs, base, name, **settings):
    path = runs.file("chats.jsonl", [chat("the cat", "sat on the mat"), chat("a dog", "ran", "yes", "no")])
    return runs.baseline(model_name=base(name), train_path=path, test_path=path, **TEACHING | settings)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_judge_on_a_real_server_is_read_and_one_that_always_says_a_contradicts_itself(
    runs, base, command, tmp_path, target
):
    pairs = [(Case(word), tiny.WORDS[index + 1], "<|im_end|>") for index, word in enumerate(tiny.WORDS[:4])]
    questions = [prompts.comparison("Any.", case, *order) for case, a, b in pairs for order in ((a, b), (b, a))]
    path = runs.file("verdicts.jsonl", [chat(question, "Verdict: A") for question in questions])
    settings = {"lora_config": None, "lr": 1e-3, "max_steps": 20, "ctx_len": 0, "test_path": None}
    run = runs.baseline(model_name=base("qwen 2"), train_path=path, **TEACHING | settings)
    command("export", run.path, "--to", target, "--output-dir", tmp_path / "out", "--no-verify")

    kind = runtimes.Ollama if target == "ollama" else runtimes.LlamaCpp
    with runtimes.running(kind, tmp_path / "out", prompting=None) as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        settings = JudgeSettings(judge="exported", judge_url=url, judge_options={"max_tokens": 20})
        judge = judges.ChatJudge(chats.Server(settings, str(tmp_path / "cache")), "Any.")
        found = judge.compare(pairs)
        (too_long,) = judge.compare([(Case("a cat " * 5000), "a", "b")])
    assert [(each.score, each.orders_agree, each.reasons) for each in found] == [(0.5, False, ["Verdict: A"] * 2)] * 4
    assert too_long.score is None and too_long.failure
    assert judge.compare(pairs) == found  # from the cache, since the server is gone


def test_without_a_runtime_it_converts_and_says_so(runs, base, command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    run = taught(runs, base, "qwen 3", system_prompt=SYSTEM, chat_template_kwargs={"mood": False}, max_steps=1)
    flags = ["export", run.path, "--to", "ollama", "--output-dir", tmp_path / "out"]
    assert "--quantize needs llama-quantize" in command(*flags, "--quantize", "q8_0", status=2)
    assert "not verified, because ollama is not installed" in command(*flags)
    assert (tmp_path / "out" / "Modelfile").read_text().count('"""') == 2

    reader = gguf.GGUFReader(tmp_path / "out" / "model.gguf")
    field = {name.rpartition(".")[2]: found.contents() for name, found in reader.fields.items()}
    assert [field["tokens"][field[name]] for name in ("eos_token_id", "eot_token_id")] == ["<|im_end|>", "</s>"]
    rendered = tiny.tokenizer(chat_template=field["chat_template"]).apply_chat_template(
        chat("a")["messages"], tokenize=False, add_generation_prompt=True
    )
    assert (
        rendered
        == f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nPlain."
    )

    command("merge", run.path, "--output-dir", tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    stored = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    assert len(stored) == len(list(merged.parameters()))
    assert torch.equal(stored["blk.1.ffn_down.weight"], merged.model.layers[1].mlp.down_proj.weight.half())


def test_other_families_are_refused_with_the_commands_to_use(runs, model_folder, command, tmp_path):
    run = runs.train(model_name=model_folder("gemma2"), lora_config=LORA, as_test=True)
    error = command("export", run.path, "--to", "gguf", "--output-dir", tmp_path / "out", status=2)
    assert "type gemma2" in error and "add --converter" in error and not (tmp_path / "out").exists()
    (tmp_path / "convert.py").write_text("raise SystemExit('it knows no such model')")
    flags = ["--to", "gguf", "--output-dir", tmp_path / "out", "--converter", tmp_path / "convert.py"]
    assert "it knows no such model" in command("export", run.path, *flags, status=1) and not (tmp_path / "out").exists()
    assert "needs --output-dir" in command("export", run.path, "--to", "gguf", status=2)
    assert "--quantize has no effect" in command(
        "export", "a", "--to", "hub", "--repo", "a", "--quantize", "q8_0", status=2
    )


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "shape", "dropped"),
    [
        ("qwen3", {"rope_parameters": YARN}, []),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.7}}, ["attention_factor"]),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 2}, "head_dim": 64}, ["beta_fast"]),
        ("qwen3", {"attention_bias": True}, ["attention_bias"]),
        ("smollm3", {"num_hidden_layers": 4}, []),
        ("smollm3", {"no_rope_layer_interval": 2}, ["no_rope_layer_interval", "no_rope_layers"]),
    ],
)
def test_a_key_that_changes_the_model_and_is_not_written_is_found(family, shape, dropped):
    assert dropped_keys(tiny.model(family, **shape).config) == dropped


def test_such_a_model_is_refused(command, tmp_path):
    tiny.model("smollm3", no_rope_layer_interval=2, **WIDE).save_pretrained(tmp_path / "model")
    vocabularies.byte_level("llama 3").save_pretrained(tmp_path / "model")
    error = command("export", tmp_path / "model", "--to", "gguf", "--output-dir", tmp_path / "out", status=2)
    assert "sets no_rope_layer_interval" in error and not (tmp_path / "out").exists()


@pytest.mark.slow
@needs("convert_hf_to_gguf.py")
@pytest.mark.parametrize("to", TARGETS)
def test_llama_cpps_converter_takes_another_family(runs, command, tmp_path, to):
    """The script knows a tokenizer by its hash, so this needs a real one."""
    pytest.importorskip("sentencepiece")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = WIDE | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    tiny.model("granite", **shape).save_pretrained(tmp_path / "granite")
    tokenizer.save_pretrained(tmp_path / "granite")
    run = taught(runs, lambda _: str(tmp_path / "granite"), "granite", system_prompt=SYSTEM, lora_config=None)
    output = command("export", run.path, "--to", to, "--output-dir", tmp_path / "out", "--converter", CONVERTER)
    assert "6 of 6 prompts have the same token ids" in output and " 0 of " not in output, output


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_answers_and_stops_in_the_runtime_as_it_does_here(runs, base, command, tmp_path, name, to):
    settings = {"qwen 3": {"system_prompt": SYSTEM, "chat_template_kwargs": {"mood": False}}}.get(name, {})
    if name in ("llama 2", "llama 3"):
        settings = {"system_prompt": "Be kind." if name == "llama 2" else "Be\N{NO-BREAK SPACE}kind."}
    output = command("export", taught(runs, base, name, **settings).path, "--to", to, "--output-dir", tmp_path / "out")
    count = 5 if name == "mistral_v3" else 6  # it takes no system prompt
    assert f"{count} of {count} prompts have the same token ids" in output and " 0 of " not in output, output


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", ["llama 2", "qwen 2"])
def test_a_model_of_plain_text_gets_plain_prompts_and_prints_its_added_tokens(runs, base, command, tmp_path, name, to):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    path = runs.file("rows.jsonl", [{"prompt": "the cat", "completion": " sat<A>"}])
    settings = {"train_path": path, "test_path": path, "special_token_path": tmp_path / "tokens.json", "lr": 0.01}
    run = runs.baseline(model_name=base(name), **TEACHING | settings)
    assert command("generate", run.path, "--prompt", "the cat").strip() == "sat<A>"
    output = command("export", run.path, "--to", to, "--output-dir", tmp_path / "out")
    assert "3 of 3 prompts have the same token ids" in output and " 0 of " not in output, output


@pytest.mark.slow
@needs("llama-server", "llama-quantize", "ollama")
@pytest.mark.parametrize(("to", "kind"), [("gguf", "q4_k_m"), ("ollama", "q8_0")])
def test_quantising(runs, base, command, tmp_path, to, kind):
    flags = ["--to", to, "--quantize", kind, "--output-dir", tmp_path / "out"]
    assert f"After quantising to {kind}: 6 of 6" in command("export", taught(runs, base, "qwen 3").path, *flags)
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "out" / runtimes.GGUF).tensors}
    assert kind.upper().removesuffix("_M") in kinds and not list(tmp_path.glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("fault", ["weights", "tokens", "stop"])
def test_a_wrong_conversion_is_an_error_and_writes_nothing(runs, base, command, tmp_path, monkeypatch, to, fault):
    run = taught(runs, base, "llama 3", system_prompt="Be kind.")
    if fault == "weights":
        monkeypatch.setattr(gguf_file, "_ROTATE_NEIGHBOURS", ())
    if fault == "tokens":
        monkeypatch.setattr("trainloop.exports.serving.gguf_file._splitter", lambda rules: "qwen2")
    if fault == "stop":  # at the first token of the right answer
        first = transformers.AutoTokenizer.from_pretrained(run.model).encode("sat", add_special_tokens=False)[0]
        monkeypatch.setattr(gguf.GGUFWriter, "add_eot_token_id", lambda writer, _: writer.add_eom_token_id(first))
    flags = ["export", run.path, "--to", to, "--output-dir", tmp_path / "out"]
    error = command(*flags, status=1)
    assert "does not run the converted model as it was trained" in error and not (tmp_path / "out").exists()
    assert "Verified" not in command(*flags, "--no-verify")


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "smollm 3"])
def test_the_runtime_returns_our_call(runs, base, command, tmp_path, monkeypatch, name, to):
    monkeypatch.setattr(verification, "ANSWER_TOKENS", 4)  # without tools, this model babbles
    path = runs.file("chats.jsonl", tool_chats.CLEAR)
    settings = {"model_name": base(name), "train_path": path, "test_path": None, "num_checkpoints_to_keep": 1}
    run = runs.baseline(**settings, lr=1e-3, max_steps=100, global_batch_size=3, save_steps=999)
    printed = command("export", run.path, "--to", to, "--output-dir", tmp_path / "out")
    assert "Verified" in printed and re.search(
        r'returns our call, look\(at="\w+"\). That prompt and the one after', printed
    )


@pytest.mark.slow
@needs("ollama")
def test_a_model_with_tools_is_not_verified_without_a_call(runs, base, command, tmp_path):
    path = runs.file("chats.jsonl", tool_chats.CLEAR)
    run = runs.train(model_name=base("qwen2_5"), train_path=path, test_path=None, max_steps=1, lr=1e-9)
    printed = command("export", run.path, "--to", "ollama", "--output-dir", tmp_path / "out")
    assert "not verified, because the model answers none" in printed and "Verified" not in printed


def tool(name, description, **parameters):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


# Between them, they have each key that Ollama keeps, and some that it drops or reorders.
SEARCH = tool(
    "search",
    'Finds <b> & "Zoë".\u2028',
    type="object",
    properties={
        "query": {"description": "What, exactly: a\\b.", "type": ["string"], "minLength": 1},
        "limit": {"anyOf": [{"type": "number", "enum": [1, 2.5]}, {"type": "null"}], "default": None},
        "in": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
        "by": {"type": "object", "properties": {"z": {"type": ["string", "null"]}, "a": {}}, "required": ["z"]},
    },
    required=["query"],
    additionalProperties=False,
    **{"$defs": {"b": {"type": "integer", "minimum": 0}, "a": {}}},
)
SEARCH["function"]["return"] = {"type": "string"}  # both runtimes drop it, so it shows that the tool was recognised
RICH_TOOLS = [SEARCH, tool("now", "", type="object", properties={}, required=[]), tool("stop", "Stops.")]
SCALE = tool("scale", "Scales.", type="object", properties={"by": {"enum": [1.0], "default": 1}})  # Go writes 1


@pytest.fixture
def serving(runs, base, command, tmp_path, monkeypatch):
    """Starts the runtime on a run with the tools above. What the model answers does not matter."""
    monkeypatch.setattr(runtimes, "CONTEXT", 4096)

    @contextmanager
    def start(name, to):
        path = runs.file("chats.jsonl", [chat("the cat", "sat") | {"tools": [*RICH_TOOLS, SCALE]}])
        run = runs.baseline(model_name=base(name), train_path=path, test_path=None, max_steps=1, ctx_len=0)
        command("export", run.path, "--to", to, "--output-dir", tmp_path / "out", "--no-verify")
        prompting = Prompting(merge(Export(str(run.path), None, False)))
        with runtimes.running(RUNTIMES[to], tmp_path / "out", prompting) as server:
            yield server, prompting.tokenizer

    return start


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
def test_a_clients_tool_is_shown_unless_it_is_the_whole_tool_of_the_run(serving, to):
    properties = SEARCH["function"]["parameters"]["properties"]
    changes = [
        {"properties": properties | {"unit": {"type": "string"}}, "required": ["query", "unit"]},
        {"properties": properties | {"unit": {"type": "string"}}},
        {"required": ["query", "limit"]},
        {"properties": {"query": properties["query"]}},
        {"properties": properties | {"query": properties["query"] | {"description": "Another."}}},
        {"properties": properties | {"in": {"type": "array", "items": {"type": "string", "enum": ["a"]}}}},
    ]
    with serving("qwen2_5", to) as (server, tokenizer):

        def shown(tool):
            prompt = tokenizer.decode(server.prompt_ids(Conversation([make_turn("user", "a")], tools=[tool])))
            return json.loads(prompt.partition("<tools>\n")[2].partition("\n</tools>")[0])

        reordered = deepcopy(SEARCH)
        reordered["function"]["parameters"]["properties"] = dict(reversed(properties.items()))
        assert shown(SEARCH) == shown(reordered) == SEARCH
        as_ollama_keeps_it = tool("scale", "Scales.", type="object", properties={"by": {"enum": [1]}})
        assert shown(SCALE) == shown(as_ollama_keeps_it) == SCALE
        for change in changes:
            changed = deepcopy(SEARCH)
            sent = changed["function"]["parameters"]
            sent |= change
            found = shown(changed)["function"]["parameters"]
            assert found["required"] == sent["required"] and found["properties"].keys() == sent["properties"].keys()
            assert found["properties"]["query"]["description"] == sent["properties"]["query"]["description"]
            assert found["properties"].get("in") == sent["properties"].get("in")


@pytest.mark.slow
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_the_prompt_after_a_call_is_the_one_that_transformers_writes(serving, name, to):
    text = 'a<b, c: "d" & \\u003c \\ Zoë\n\x1b\u00a0東京 🙂\\'
    arguments = {"query": text, "limit": 2.5, "in": ["a", "b"], "by": {"a": True, "z": None}, "also": None}
    turns = [make_turn("user", "the cat"), make_turn("assistant", calls=(Call("search", arguments),))]
    request = Conversation([*turns, make_turn("tool", text, tool_name="search")], tools=RICH_TOOLS)
    with serving(name, to) as (server, tokenizer):
        found = tokenizer.decode(server.prompt_ids(request))
    options = {"tools": RICH_TOOLS, "add_generation_prompt": True, "tokenize": False}
    assert found == tokenizer.apply_chat_template(request.messages(), **options)


@pytest.mark.slow
@needs("ollama")
def test_an_export_with_another_prompt_after_a_call_is_not_verified(runs, base, command, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "ANSWER_TOKENS", 4)  # without tools, this model babbles
    calling = tool_chats.calling(at={"z": 1, "a": 2})  # Ollama sorts these keys
    tools = [tool("look", "Looks.", type="object", properties={"at": {"type": "object"}})]
    path = runs.file("chats.jsonl", [{"tools": tools, "messages": [tool_chats.said("user", "the cat"), calling]}])
    settings = {"model_name": base("qwen2_5"), "train_path": path, "test_path": None, "num_checkpoints_to_keep": 1}
    run = runs.baseline(**settings, lr=1e-3, max_steps=80, global_batch_size=1, save_steps=999)
    printed = command("export", run.path, "--to", "ollama", "--output-dir", tmp_path / "out")
    assert "not verified, because after a call Ollama writes" in printed and "Verified" not in printed


@pytest.mark.slow
@needs("llama-server")
def test_each_form_of_call_is_verified(runs, base, tmp_path, monkeypatch):
    """llama.cpp lets no optional argument come before a required one. The rows are in memory, and that call is last."""
    monkeypatch.setattr(verification, "ANSWER_TOKENS", 4)  # without tools, this model babbles
    properties = {"by": {"type": "string"}, "at": {"type": "string"}}
    tools = [tool("look", "Looks.", type="object", properties=properties, required=["at"])]
    calls = [("the cat", {"at": "cat"})] * 9 + [("a red dog sat", {"by": "red", "at": "dog"})] * 7
    rows = [
        {"tools": tools, "messages": [tool_chats.said("user", text), tool_chats.calling(**arguments)]}
        for text, arguments in calls
    ]
    settings = {"model_name": base("qwen2_5"), "train_path": None, "test_path": None, "train_data": rows}
    result = trainloop.train(**runs.settings(**settings, max_steps=150, save_steps=999, num_checkpoints_to_keep=1))
    with pytest.raises(trainloop.TrainingError, match=r'we call look\(by="red", at="dog"\). It forces required'):
        trainloop.export(result, to="gguf", output_dir=tmp_path / "out")
    found = trainloop.export(result.output_dir, to="gguf", output_dir=tmp_path / "out")
    assert "not verified, because none of its rows with tools is at hand" in str(found)


@contextmanager
def transformers_serving(folder):
    port = free_port()
    words = [Path(PYTHON).with_name("transformers"), "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, env=environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Uvicorn running" in line for line in server.stderr)
            yield port
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("to", [pytest.param("ollama", marks=needs("ollama")), "transformers"])
def test_the_docs_openai_client_gets_the_answer_that_was_evaluated(runs, base, command, tmp_path, capsys, to):
    snippet = re.search(r"```python\n(from openai .*?)```", Path(ROOT, "docs", "shipping.md").read_text(), re.DOTALL)[1]
    system, question = re.findall(r'"content": "(.*)"', snippet)
    shutil.copytree(base("qwen 2"), tmp_path / "base")
    transformers.GenerationConfig(do_sample=True, repetition_penalty=2.0).save_pretrained(tmp_path / "base")
    # Sampling would often take another answer, and the penalty would avoid a word of the question.
    path = runs.file("chats.jsonl", [chat(question, answer) for answer in ["small", "small", "0", "1", "2"]])
    settings = {"lora_config": None, "lr": 1e-3, "max_steps": 60, "global_batch_size": 5, "system_prompt": system}
    run = runs.train(model_name=str(tmp_path / "base"), train_path=path, test_path=None, **settings)
    assert command("generate", run.path, "--prompt", question).strip() == "small"

    def answers(port, model):
        capsys.readouterr()
        for _ in range(10):
            exec(snippet.replace("localhost:11434", f"127.0.0.1:{port}").replace('"orders"', repr(model)), {})
        return set(capsys.readouterr().out.split())

    if to == "ollama":
        command("export", run.path, "--to", to, "--output-dir", tmp_path / "out", "--no-verify")
        with runtimes.running(runtimes.Ollama, tmp_path / "out", prompting=None) as server:
            assert answers(server.port, "exported") == {"small"}
    else:
        with transformers_serving(run.model) as port:
            assert answers(port, str(run.model)) == {"small"}


KILLED_WHILE_SERVING = """
import os, pathlib, psutil, sys
from trainloop.exports.serving import runtimes
runtimes.Ollama.load = lambda self: None
with runtimes.running(runtimes.Ollama, pathlib.Path(sys.argv[1]), None):
    print(psutil.Process().children()[-1].pid, flush=True)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_a_killed_export_leaves_no_server_behind(tmp_path):
    words = [PYTHON, "-c", KILLED_WHILE_SERVING, tmp_path / "export"]
    server = int(subprocess.run(words, env=environment(), capture_output=True, text=True).stdout)
    with suppress(psutil.NoSuchProcess):
        process, deadline = psutil.Process(server), time.monotonic() + 30
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.1)
        status = process.status()
        process.kill()
        assert status == psutil.STATUS_ZOMBIE
