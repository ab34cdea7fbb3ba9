"""Small random models of the Llama family, saved by transformers with tokenizers of each family's form."""

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from blt.text.vocabulary import byte_characters
from tests.commands import TEXT

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# As Qwen3's does, it writes the last reply otherwise than earlier ones.
THINKING = CHATML.replace(
    "m.content", "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ ' [INST] ' + m.content + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{% generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ raise_exception('No system prompt!') }}{% endif %}{% endfor %}"
)
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def _byte_level(alphabet, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    if normalizer:
        tokenizer.normalizer = normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=380, initial_alphabet=alphabet, special_tokens=SPECIAL, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT[:20000].decode()], trainer)
    return tokenizer


def _sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=SPECIAL + fallback, show_progress=False)
    trained.train_from_iterator([TEXT[:20000].decode()], trainer)
    tokenizer = Tokenizer(trained.model)
    tokenizer.model.byte_fallback = True
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def _with_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA_3 | {"rope_theta": 100.0}}, "{{ bos_token }}" + CHATML),
    "smollm2": ("llama", {"tie_word_embeddings": True}, CHATML),
    "mistral": ("mistral", {"sliding_window": 9}, INST),
    "qwen2": (
        "qwen2",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        CHATML,
    ),
    "qwen3": ("qwen3", {"head_dim": 20}, THINKING),
}
_TOKENIZERS = {
    "llama": lambda: _with_bos(_byte_level(byte_characters())),
    "smollm2": lambda: _byte_level(byte_characters()[8:0xF0]),  # It lacks some bytes.
    "mistral": lambda: _with_bos(_sentencepiece()),
}


def saved(family, folder="llama", has_template=True):
    """Returns transformers' model and tokenizer."""
    torch.manual_seed(0)
    model_type, settings, template = FAMILIES[family]
    sizes = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=448,
        num_key_value_heads=2,
        max_position_embeddings=512,
        bos_token_id=0,
        eos_token_id=2,
        **sizes,
        **settings,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():  # Gains and biases too.
        weight.data += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    backend = _TOKENIZERS.get(family, lambda: _byte_level(byte_characters(), normalizers.NFC()))()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=template if has_template else None,
    )
    tokenizer.save_pretrained(folder)
    return model, tokenizer
