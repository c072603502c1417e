import shlex

import pytest

from ezpz.cluster.secrecy import HIDDEN, find_named, hide_settings, hide_variables, hide_words


def test_settings_about_a_models_tokens_are_no_secrets():
    plain = {"MAX_TOKENS": "512", "TOKENIZERS_PARALLELISM": "false", "TOKENIZER": "gpt2"}
    plain |= {
        "NUM_PASSES": "3",
        "TOKEN_DROPOUT": "0.1",
        "KEYPOINTS": "COCO17",
        "TOKEN_MODE": "char",
    }
    secret = {"HF_TOKEN": "123", "API_TOKENS": "a1,b2", "MYKEY": "x", "TOKENIZER_KEY": "x"}
    assert hide_variables(plain | secret, {}) == plain | dict.fromkeys(secret, HIDDEN)


@pytest.mark.parametrize(
    "line",
    [
        "+wandb.key={}",
        "++auth.apiKey={}",
        "--hfToken {}",
        "-token {}",
        "'+wandb={{key:{},project:x}}'",
        "WANDB.API_KEY {}",
        "--password -{0}{0}",
        "--service_key {}",
        "'--password=a b {}'",
        "--opts=wandb.key={}",
        "'https://example.invalid/a.csv?x=1&token={}&y=2'",
        "'https://example.invalid/a?X-Amz-Signature={}'",
        "postgres://me:a/{}@db/runs",
        "https://me:a@{}@example.invalid",
        "https://{}@example.invalid/a.git",
        "sh -c 'GH_PAT={} python3 a.py'",
        "sh -c 'a.py --api-key \"two {}\"'",
        """--settings '{{"hub": {{"token": "{}"}}}}'""",
        "-H 'Authorization: Bearer {}'",
        "--token {0}{0} --name run-{0}{0}",
    ],
)
def test_a_secret_among_the_arguments_is_hidden(line):
    shown = shlex.join(hide_words(shlex.split(line.format("zq7w")), {}))
    assert "zq7w" not in shown and HIDDEN in shown


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens 512 --tokenizer gpt2 --pad-token '<pad>' --num-key-value-heads 8",
        "data.text_key=content --use_auth_token True --secretion-rate 3 --second-pass beam",
        "--dataset_key wikitext --data data/wikitext-103 --initializer_token cat --secret_len 64",
        "python3 secrets.py server.key out.txt --api-key --verbose",
        "docker://ubuntu:22.04@sha256:abc git+ssh://git@example.invalid/a.git@v1",
        "https://example.invalid:8443/a.git@main hf://datasets/a/b@main /my/secret:/inside",
        "python3 -c 'print(sorted(words, key=len)); token = next(tokens)'",
        "sh -c 'a.py --token $HF_TOKEN' 'wandb.key=${oc.env:KEY}' 'Missing key: lr'",
    ],
)
def test_ordinary_arguments_stay(line):
    assert hide_words(words := shlex.split(line), {}) == words


def test_settings_are_hidden_by_name_and_by_value():
    plain = {"max_tokens": 5, "tokenizer": "gpt2", "eos_token": "</s>", "hub_token": None}
    secret = {"hfToken": "a", "credentials": {"user": "b"}, "password": 12345678, "n": ["x-known"]}
    assert hide_settings(plain | secret, ["known"]) == plain | {
        "hfToken": HIDDEN,
        "credentials": {"user": HIDDEN},
        "password": HIDDEN,
        "n": [f"x-{HIDDEN}"],
    }


@pytest.mark.parametrize(
    ("name", "line", "is_found"),
    [
        ("a.py", 'os.environ["HF_TOKEN"] = "{}"', True),
        ("a.py", 'wandb.login(key="{}")', True),
        ("a.py", 'token: str = "{}"', True),
        ("a.yaml", "  api_key: {}", True),
        ("a.ipynb", r'"wandb.login(key=\"{}\")"', True),
        ("a.py", 'os.getenv("WANDB_API_KEY", "{}")', True),
        ("a.py", 'add_argument("--wandb-key", type=str, default="{}")', True),
        ("a.py", 'headers = {{"Authorization": "Bearer {}"}}', True),
        ("a.sh", "echo ${{WANDB_API_KEY:-{}}}", True),
        ("README.md", "export WANDB_API_KEY={}", True),
        ("Dockerfile", "ENV WANDB_API_KEY {}", True),
        ("a.lock", 'tiktoken = "==0.12.0"\ndetect-secrets==1.5 --hash=sha256:{}', False),
        ("a.sh", "export GH_PAT={}\r", True),
        ("a.sh", "python3 a.py --token {}", True),
        ("a.txt", "https://me:{}@example.invalid/simple", True),
        ("a.py", 'token = "{}"  # pragma: allowlist secret', False),
        ("a.py", "token = vocabulary_{}", False),
        ("a.py", 'key = "model.layers.0.weight"; PASSWORD = "password"', False),
        ("a.yaml", "api_key: YOUR_KEY_HERE\ntoken: ${{oc.env:HF_TOKEN}}\nsecret: ~/a/b1234", False),
        ("vocab.json", '{{"password": 28712345, "token": 30001234}}', False),
    ],
)
def test_what_counts_as_a_secret_in_a_file(name, line, is_found):
    finding = find_named("first\n" + line.format("3f9a" * 8), name)
    assert (finding and finding.line) == (2 if is_found else None)
