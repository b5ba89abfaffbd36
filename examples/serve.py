"""A serving loop over `qwen.step`: a page allocator, a prefix that all requests share, and drafts that roll back.

Requests join the batch as others finish. Each step guesses a few tokens for every request, by finding its last token
earlier in its text, and keeps the guesses that greedy decoding would have made.

    python examples/serve.py                      # a small random model
    python examples/serve.py Qwen/Qwen3.5-0.8B --prefix "Translate into French. " "Good morning:" "Thank you:"
"""

import argparse
import collections
import dataclasses
import functools

import jax
import numpy as np
from tqdm import tqdm

import jaxkern
from jaxkern import qwen

PAGE, CHUNK = 64, 128
SMALL = qwen.PRESETS["Qwen3.5-0.8B"] | {
    "vocab_size": 16,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


@dataclasses.dataclass
class Sequence:
    """The state has seen `tokens[:seen]`, and is in `slots[0]`. The other slots are spares for drafts."""

    tokens: list
    seen: int
    slots: list
    pages: list


class Allocator:
    """Hands out the numbers below `count`, and takes each back when its last user has released it."""

    def __init__(self, count):
        self.free, self.users = list(range(count)), collections.Counter()

    def take(self, count):
        return self.share([self.free.pop() for _ in range(count)])

    def share(self, numbers):
        self.users.update(numbers)
        return list(numbers)

    def release(self, numbers):
        self.users.subtract(numbers)
        self.free += [number for number in numbers if not self.users[number]]


@functools.partial(jax.jit, donate_argnums=1, static_argnames="max_seqlen")
def greedy_step(model, state, *indices, **options):
    logits, state = qwen.step(model, state, *indices, **options)
    return logits.argmax(-1), state


@functools.partial(jax.jit, donate_argnums=0)
def copy_page(state, source, target):
    copy = lambda pool: jaxkern.copy_pages(pool, source, target) if isinstance(pool, jaxkern.PagedKVCache) else pool
    return qwen.State(tuple(map(copy, state.layers)))


def padded(values, size, fill=-1):
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


def pages_for(tokens):
    return -(-tokens // PAGE)


def draft(tokens, count):
    """What followed the last token when it was last seen."""
    earlier = [i for i, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    return tokens[earlier[-1] + 1 :][:count] if earlier else []


class Server:
    def __init__(self, model, prefix, longest, rows, drafts, kv_format="bf16"):
        self.model, self.rows, self.drafts, self.width = model, rows, drafts, pages_for(longest)
        slots, pages = 1 + rows * (drafts + 2), pages_for(len(prefix)) + rows * (self.width - len(prefix) // PAGE)
        self.state = qwen.State.create(model, slots, pages, PAGE, k_format=kv_format)
        self.slots, self.pages, self.guessed, self.kept = Allocator(slots), Allocator(pages), 0, 0
        self.prefix = Sequence(list(prefix), 0, self.slots.take(1), self.pages.take(pages_for(len(prefix))))
        self.prefill(self.prefix, self.prefix.slots[0])

    def prefill(self, sequence, start):
        """Runs the unseen tokens from the state in slot `start`, and returns the token after them."""
        table, slot, best = padded(sequence.pages, self.width)[None], sequence.slots[0], None
        while chunk := sequence.tokens[sequence.seen :][:CHUNK]:
            sequence.seen += len(chunk)
            indices = np.array([0, len(chunk)]), np.array([slot]), table, np.array([sequence.seen])
            best, self.state = greedy_step(
                self.model, self.state, padded(chunk, CHUNK), *indices, read_slots=np.array([start])
            )
            start = slot
        return None if best is None else int(best[0])

    def admit(self, prompt, max_tokens):
        """The prefix's whole pages are shared. A partly filled one is copied, since the request writes there."""
        tokens, whole = self.prefix.tokens + list(prompt), self.prefix.seen // PAGE
        own = self.pages.take(pages_for(len(tokens) + max_tokens) - whole)
        if self.prefix.seen % PAGE:
            self.state = copy_page(self.state, np.array(self.prefix.pages[whole:]), np.array(own[:1]))
        pages = self.pages.share(self.prefix.pages[:whole]) + own
        sequence = Sequence(tokens, self.prefix.seen, self.slots.take(self.drafts + 2), pages)
        sequence.tokens.append(self.prefill(sequence, self.prefix.slots[0]))
        return sequence

    def decode(self, sequences, limits):
        """Adds to each sequence one token, and as many of its drafts as were right. None grows past its limit."""
        runs = [
            s.tokens[-1:] + draft(s.tokens, min(self.drafts, limit - len(s.tokens) - 1))
            for s, limit in zip(sequences, limits, strict=True)
        ]
        pairs, size = list(zip(sequences, runs, strict=True)), self.rows * (self.drafts + 1)
        bounds = np.cumsum([0, *map(len, runs)])
        # The state after a run's token `i` goes to the sequence's slot `i + 1`.
        best, self.state = greedy_step(
            self.model,
            self.state,
            padded([token for run in runs for token in run], size),
            padded(bounds, self.rows + 1, bounds[-1]),
            padded([s.slots[len(run)] for s, run in pairs], self.rows),
            np.stack(
                [padded(pages, self.width) for pages in [s.pages for s in sequences] + [[]] * (self.rows - len(runs))]
            ),
            padded([s.seen + len(run) for s, run in pairs], self.rows, 0),
            read_slots=padded([s.slots[0] for s in sequences], self.rows),
            save_slots=padded([slot for s, run in pairs for slot in [*s.slots[1 : len(run)], -1]], size),
            logits_at=np.arange(size),
            max_seqlen=self.drafts + 1,
        )
        for (s, run), wanted in zip(pairs, np.split(np.asarray(best), bounds[1:]), strict=False):
            count = 1 + int(np.cumprod(wanted[:-1] == run[1:]).sum())
            # To roll back, continue from the last good slot. Rejected keys lie past `seen`, and will be overwritten.
            s.tokens += wanted[:count].tolist()
            s.seen += count
            s.slots[0], s.slots[count] = s.slots[count], s.slots[0]
            self.guessed, self.kept = self.guessed + len(run) - 1, self.kept + count - 1

    def serve(self, prompts, max_tokens):
        """The new tokens for each prompt."""
        starts = [len(self.prefix.tokens) + len(prompt) for prompt in prompts]
        waiting, running, results = collections.deque(enumerate(prompts)), {}, {}
        with tqdm(total=len(prompts), desc="serving", unit="request") as bar:
            while waiting or running:
                while waiting and len(running) < self.rows:
                    i, prompt = waiting.popleft()
                    running[i] = self.admit(prompt, max_tokens)
                for i, s in list(running.items()):
                    new = s.tokens[starts[i] :]
                    ends = [n + 1 for n, token in enumerate(new) if token in self.model.config.eos_token_id]
                    if ends or len(new) == max_tokens:
                        results[i] = new[: min(ends, default=max_tokens)]
                        self.slots.release(s.slots)
                        self.pages.release(running.pop(i).pages)
                        bar.update()
                if running:
                    self.decode(list(running.values()), [starts[i] + max_tokens for i in running])
        return [results[i] for i in range(len(prompts))]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a folder or a hub name; by default a small random model")
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "1, 1, 2, 3, 5,"])
    parser.add_argument("--prefix", default="", help="text that comes before every prompt")
    for name, default in {"max-tokens": 64, "rows": 4, "drafts": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="%(default)s by default")
    args = parser.parse_intermixed_args(argv)
    if min(args.max_tokens, args.rows, args.drafts + 1, *map(len, args.prompts)) < 1:
        parser.error("--max-tokens and --rows should be at least 1, --drafts at least 0, and no prompt empty")

    if args.model is None:
        model, rng, show = qwen.init(jax.random.key(0), SMALL), np.random.default_rng(0), str
        prefix, *prompts = (rng.integers(16, size=size).tolist() for size in (100, *range(5, 65, 6)))
    else:
        model, tokenizer = qwen.load(args.model), qwen.Tokenizer(args.model)
        (prefix, *prompts), show = map(tokenizer.encode, (args.prefix, *args.prompts)), tokenizer.decode
    server = Server(model, prefix, len(prefix) + max(map(len, prompts)) + args.max_tokens, args.rows, args.drafts)
    for prompt, new in zip(prompts, server.serve(prompts, args.max_tokens), strict=True):
        print(f"{show(prompt)} → {show(new)}\n")
    print(f"{server.kept} of {server.guessed} drafted tokens were kept")


if __name__ == "__main__":
    main()
