"""The cache of prompts, on a tiny model with random weights whose template takes tools."""

import pytest
import tokenizers
import torch
import transformers

from nlt_dspy.lm.local.network import Network
from nlt_dspy.lm.local.template import Chat

pytestmark = pytest.mark.slow
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
TOOLS = [{"type": "function", "function": {"name": "track", "description": "Finds a parcel. " * 20}}]


@pytest.fixture
def network(tmp_path):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([""], special_tokens=["<s>", "</s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=backend.get_vocab_size(), initializer_range=0.5, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return Network(str(tmp_path), "cpu", "float32")


@pytest.mark.parametrize("roles", [["user"], ["system", "user"], ["user", "assistant", "user"]], ids=" ".join)
def test_the_tools_are_read_once_for_all_conversations(network, tmp_path, roles):
    read = []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.extend(ids[0][0].tolist()))
    for text in ("Where is it?", "Has it come?"):
        chat = Chat([{"role": role, "content": "Help." if role == "system" else text} for role in roles], TOOLS)
        state = network.start(chat, ids := network.template.chat(chat))
        [logits] = network.run(state, [len(state.pending) - 1])
    assert network.template.decode(read).count("track") == 1
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([ids])).logits[0, -1]
    assert logits.tolist() == pytest.approx(stock.tolist(), abs=1e-3)
