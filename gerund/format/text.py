"""What a model's folder says about its text, as a `.gem` keeps it."""

from dataclasses import dataclass, field

from gerund.format.generated import gem_pb2

# In the order in which sentence-transformers joins them, when it is given several.
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True, slots=True)
class EmbeddingSettings:
    pooling: tuple[str, ...] = ("mean",)
    normalize: bool = True
    # The tokens at which a text is cut, special ones included.
    max_tokens: int | None = None
    lowercase: bool = False
    # Goes before every text.
    prefix: str = ""
    # Steps that the folder asks for after the model, and that Gerund does not have.
    unsupported: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TextSettings:
    # The content of `tokenizer.json` in UTF-8. As text it would take two to four times the memory.
    tokenizer: bytes = field(repr=False)
    # Jinja source; empty for a model that does not chat.
    chat_template: str = ""
    # The template's variables, such as `bos_token`.
    special_tokens: dict[str, str] = field(default_factory=dict)
    stop_tokens: tuple[int, ...] = ()
    # The most tokens that a sequence may have.
    context: int | None = None
    embedding: EmbeddingSettings = EmbeddingSettings()


def encode_text(text: TextSettings) -> gem_pb2.Text:
    embedding = text.embedding
    return gem_pb2.Text(
        tokenizer=text.tokenizer.decode(),
        chat_template=text.chat_template,
        special_tokens=text.special_tokens,
        stop_tokens=text.stop_tokens,
        context=text.context,
        embedding=gem_pb2.Embedding(
            pooling=embedding.pooling,
            normalize=embedding.normalize,
            max_tokens=embedding.max_tokens,
            lowercase=embedding.lowercase,
            prefix=embedding.prefix,
            unsupported=embedding.unsupported,
        ),
    )


def decode_text(message: gem_pb2.Text) -> TextSettings:
    embedding = message.embedding
    if not embedding.pooling or not set(embedding.pooling) <= set(POOLING_MODES):
        raise ValueError(f"its pooling is {list(embedding.pooling)}")
    return TextSettings(
        message.tokenizer.encode(),
        message.chat_template,
        dict(message.special_tokens),
        tuple(message.stop_tokens),
        message.context or None,
        EmbeddingSettings(
            tuple(embedding.pooling),
            embedding.normalize,
            embedding.max_tokens or None,
            embedding.lowercase,
            embedding.prefix,
            tuple(embedding.unsupported),
        ),
    )
