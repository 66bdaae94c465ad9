"""Fine-tune a pretrained Llama model on a text file, and save it as a folder that `minigrad generate` reads.

    python examples/finetune.py my.txt tuned
    minigrad generate --model tuned --prompt "Once"

It needs the `hub` extra. The default model has 135 million parameters, and needs about 4 GB of memory to train.
"""

import argparse
from pathlib import Path

import minigrad as mg
from minigrad import models, nn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a text file")
parser.add_argument("out", type=Path, help="a new folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--encoding", default="utf-8-sig", help="that of the text, if it is not UTF-8")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()
if args.out.exists() or not args.text.is_file():
    parser.error("text must be a file, and out must not exist yet")
if min(args.steps, args.batch, args.context) < 1 or not args.lr > 0:
    parser.error("--steps, --batch, --context and --lr must be positive")

device = "cuda" if mg.cuda.is_available() else "cpu"
try:
    text = args.text.read_text(encoding=args.encoding)
    tokenizer, model = models.Tokenizer(args.model), models.load_llama(args.model, device=device)
    tokens = mg.tensor(tokenizer.encode(text), mg.int64, device)
except UnicodeError:
    parser.error(f"{args.text} is not in the expected encoding; name its own with --encoding, such as utf-16 or cp1252")
except (
    ValueError,
    LookupError,
    RuntimeError,
    MemoryError,
) as error:  # no such model or encoding, no hub extra, no room
    parser.error(str(error))
if len(tokens) <= 2 * (window := args.context + 1):
    parser.error(f"the text has {len(tokens)} tokens, and needs more than {2 * window}; try a smaller --context")
held_out, training = tokens[-window:].unsqueeze(0), tokens[:-window]

optimizer = mg.optim.AdamW(model.parameters(), lr=args.lr)
schedule = mg.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)


def loss_on(windows: mg.Tensor) -> mg.Tensor:
    with mg.autocast(device, mg.bfloat16, enabled=device == "cuda"):
        return nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@mg.compile
def step() -> mg.Tensor:
    starts = mg.randint(len(training) - args.context, (args.batch, 1), device=device)
    loss = loss_on(training[starts + mg.arange(window, device=device)])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


with mg.no_grad():
    print(f"held-out loss before: {loss_on(held_out):.3f}")
model.train()
for number in range(1, args.steps + 1):
    print(f"step {number}: loss {step():.3f}", flush=True)
    schedule.step()
model.eval()
with mg.no_grad():
    print(f"held-out loss after: {(final := loss_on(held_out)):.3f}")
if not final.isfinite():
    raise SystemExit("training diverged, so nothing is saved; try a lower --lr")
models.save_llama(model, args.out, tokenizer)
