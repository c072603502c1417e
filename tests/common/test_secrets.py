# ruff: noqa: E501 (real command lines)
import os
import random
import shlex
import string
from pathlib import Path

import pytest

from ezpz.common.errors import EzpzError
from ezpz.common.secrets import (
    HIDDEN,
    collect_secret_values,
    find_likely_secret,
    may_be_secret_variable,
    paths_of_secret_files,
    redact_command,
    redact_secret_values,
    redact_settings,
    redact_variables,
)

MADE_UP = "zq7wK2mxR9vt4Lp8Zs3n"
# As people choose them, and as services make them.
CHOSEN = ["hunter2", "correcthorse", "Tr0ub4dor!3", MADE_UP]
ISSUED = [MADE_UP, "3f9a" * 10, "1b4e28ba-2fa1-11d2-883f-0016d3cca427", "made-up-secret-123"]


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


ORDINARY_VARIABLES = """
MAX_TOKENS=512 TOKENIZERS_PARALLELISM=false TOKENIZER=gpt2 NUM_PASSES=3 TOKEN_DROPOUT=0.1
KEYPOINTS=COCO17 TOKEN_MODE=char TRAIN_TOKENS=10B TOTAL_TOKENS=300000000000 MODEL_KEY=llama3-8b
TOKENS_PER_STEP=4M WARMUP_TOKENS=3.75e8 THINK_TOKEN=<think> PAD_TOKEN=[PAD] OBSM_KEY=X_pca
DATASET_KEY=wikitext-103-raw-v1 PWD=/home/me/work OLDPWD=/home/me APPTAINER_PWD=/work
HF_TOKEN_PATH=/home/me/.hf/token HF_HUB_DISABLE_IMPLICIT_TOKEN=1 SSH_AUTH_SOCK=/tmp/ssh-Xk3j9QzL0a/1
GOOGLE_APPLICATION_CREDENTIALS=/home/me/sa.json KEY_DIM=64 AUTHOR=me XDG_SESSION_ID=1234
GIT_COMMIT=3f9a3f9a3f9a3f9a3f9a3f9a3f9a3f9a3f9a3f9a WANDB_RUN_ID=zq7wk2mx PASS_AT_K=1,10,100
DATA=abfss://shards@lab.dfs.core.windows.net/a SPECIAL_TOKENS=<a>,<b> CLS_PW=1.0 NUM_KEYS=8
THINK_TOKEN=151667 NCCL_IB_PKEY=0x8001 CACHE_BYPASS=all
"""


@pytest.mark.parametrize("setting", ORDINARY_VARIABLES.split())
def test_an_ordinary_variable_stays(setting):
    variables = dict([setting.split("=", 1)])
    assert redact_variables(variables, variables) == variables and not collect_secret_values(
        variables
    )


@pytest.mark.parametrize(
    "name",
    """
    SLURM_JWT DB_PW DB_PASS DBPASS PGPASSWORD MYSQL_PWD SSHPASS HF_TOKEN HF_TOKEN_2 MY_TOKEN GH_PAT
    API_TOKENS OPENAI_API_KEYS KAGGLE_KEY WANDB_KEY AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
    PASSWORD_FOR_DB API_KEY_STAGING REDIS_AUTH LICENSE_KEY S3_CREDS GPG_PASSPHRASE CLIENTSECRET
    """.split(),  # noqa: SIM905
)
def test_a_variable_that_is_surely_a_secret_is_hidden_whatever_its_value(name):
    for value in (*CHOSEN, *ISSUED):
        assert redact_variables({name: value, "COPY": f"a {value}"}, {}) == {
            name: HIDDEN,
            "COPY": f"a {HIDDEN}",
        }


@pytest.mark.parametrize(
    "name", ["MYKEY", "MODEL_KEY", "GROQ_KEY", "TOKEN_PROD", "KEYS", "SESSION"]
)
def test_a_doubtful_variable_is_hidden_if_its_value_is_a_key(name):
    assert [redact_variables({name: value}, {})[name] for value in ISSUED] == [HIDDEN] * len(ISSUED)


@pytest.mark.parametrize(
    "alphabet", ["0123456789abcdef", string.ascii_letters, string.ascii_letters + "0123456789-_"]
)
def test_generated_keys_are_not_taken_for_words(alphabet):
    dice = random.Random(0)
    keys = ("".join(dice.choices(alphabet, k=dice.randint(32, 48))) for _ in range(300))
    assert {redact_command(["--model_key", key], {})[1] for key in keys} == {HIDDEN}


WITH_PASSWORDS = """
--pwd {}
--db-pw={}
--pw {}
--smtp_pass {}
--password -{0}{0}
'--password=a b {}'
db.password={}
--hfToken {}
-token {}
--jwt {}
--service_key {}
+wandb.key={}
++auth.apiKey={}
WANDB.API_KEY {}
--opts=wandb.key={}
--auth bob:{}
'api_keys=[{0},{0}x]'
'https://example.invalid/a.csv?x=1&token={}&y=2'
'https://example.invalid/a?X-Amz-Signature={}'
'https://example.invalid/a?key={}'
postgres://me:a/{}@db/runs
https://me:a@{}@example.invalid
'Server=db;Uid=me;Pwd={};'
env DB_PW={} python3 a.py
sh -c 'GH_PAT={} python3 a.py'
sh -c 'a.py --api-key "two {}"'
--settings '{{"hub": {{"token": "{}"}}}}'
-H 'Authorization: Bearer {}'
-H 'Authorization: token {}'
-H 'X-Api-Key: {}'
--token {0}{0} --name run-{0}{0}
curl -u bob:{} https://example.invalid
curl -sSL 'https://example.invalid/?a=1&b=2' --user 'bob:a b;{}'
/usr/bin/curl -ubob:{}
curl -fsSu bob:{}
sh -c 'curl -o a --user=bob:{} https://example.invalid && python3 a.py'
sh -c 'curl -u "bob:{}" https://example.invalid'
wandb login {}
python3 -m wandb login --relogin --host https://example.invalid {}
bash -c 'wandb login {}; python3 a.py'
docker login -u bob -p {} example.invalid
sh -c 'echo {} | docker login -u bob --password-stdin'
sshpass -p {} scp a b:
mysql -u bob -p{} runs
redis-cli -h db -a {}
aws configure set aws_secret_access_key {}
mc alias set lab https://example.invalid bob {}
hf auth login --token {}
git -c 'http.extraheader=AUTHORIZATION: bearer {}' pull
lftp -u bob,{} example.invalid
smbclient -U bob%{}
http -a bob:{} example.invalid
"""
WITH_KEYS = """
--model_key {}
--key={}
--think_token {}
'+wandb={{key:{},project:x}}'
--api_keys {0}1 {0}2 --lr 1
--keys {}
sh -c 'a.py --api_keys {0}1 {0}2'
https://{}@example.invalid/a.git
-H 'Cookie: session={}'
"""


@pytest.mark.parametrize("line", lines(WITH_PASSWORDS) + lines(WITH_KEYS))
def test_a_secret_among_the_arguments_is_hidden(line):
    for secret in ISSUED + CHOSEN * (line in lines(WITH_PASSWORDS)):
        shown = redact_command(shlex.split(line.format(secret)), {})
        assert secret not in shlex.join(shown) and HIDDEN in shlex.join(shown)
        assert redact_command(shown, {}) == shown


def test_only_the_secret_is_hidden_and_its_copies_are_known():
    words = ["sh", "-c", f"curl -u bob:{MADE_UP} a && wandb login {MADE_UP}x; python3 -u a.py"]
    assert (
        redact_command(words, {})[2]
        == f"curl -u bob:{HIDDEN} a && wandb login {HIDDEN}; python3 -u a.py"
    )
    assert collect_secret_values({}, words) == [f"{MADE_UP}x", MADE_UP]


@pytest.mark.parametrize(
    "token",
    ["hf_" + "aB" * 17, "ghp_" + "a1" * 18, "sk-" + "a1" * 24, ".".join(["eyJ" + "a" * 12] * 3)],
)
def test_a_token_of_a_known_shape_is_hidden_under_any_name(token):
    assert redact_command(["login", token, f"--text_key={token}"], {})[1:] == [
        HIDDEN,
        f"--text_key={HIDDEN}",
    ]
    assert redact_secret_values(f"got {token}.", []) == f"got {HIDDEN}." and may_be_secret_variable(
        "MINE", token
    )


ORDINARY_LINES = r"""
--model_key gpt2 --obsm_key X_pca --think_token '<think>' --batch_key donor_id --key X_umap
--model_key meta-llama/Llama-3.1-8B-Instruct --teacher_key Qwen/Qwen2.5-0.5B --clip_key ViT-B/32
--model_key mistralai/Mixtral-8x7B-v0.1 --hf_model_key facebook/wav2vec2-base-960h --vae_key sd3m
--model_key TinyLlama/TinyLlama-1.1B-Chat-v1.0 --arch_key resnet50 --env_key HalfCheetah-v4
--model_key vit_base_patch16_224.augreg2_in21k_ft_in1k --task_key BreakoutNoFrameskip-v4
--checkpoint_key teacher --model_key 'model|module' --emb_key x_norm_clstoken --layer_key blocks.11
--json-keys text --tokenizer-type GPT2BPETokenizer --append-eod --train-tokens 300000000000
--max_tokens 512 --tokenizer gpt2 --pad-token '<pad>' --num-key-value-heads 8 --tokens 10B
--eot_token '<|im_end|>' --response_token '### Response:' --step_token ки --good_token + --token '[CLS]'
--instance_token sks --modifier_token '<new1>' --initializer_token cat --think_token 151667
--additional_special_tokens '<a>' '<b>' --keys input_ids attention_mask --ignore_keys past_key_values
--select_key val/acc@1 --best_key eval_rougeLsum --ckpt_key epoch=3-step=1200.ckpt --s3_key a/20240131/b
data.text_key=content data.prompt_key=prompt data.reward_fn_key=data_source +model.cond_key=T5XXL
'camera_keys=[agentview_rgb,robot0_eye_in_hand]' 'tokens=[PAD]' MODEL.WEIGHT_KEY state_dict_ema
--use_auth_token True --secretion-rate 3 --second-pass beam --render_pass depth --pass 2 --bypass attn
--dataset_key wikitext --data data/wikitext-103 --secret_len 64 --num_secrets 5 --task passkey
--sample_key SRR1234567 --model_key Qwen2ForCausalLM --session_key ses-01 --net_key lstm256x2
--cls_pw 1.0 --pw 5 --pat 10 --file_pat '*.tar' --sig 0.1 --session 3 --auth none --keypoints 17
--api_key_env OPENAI_API_KEY --password_file pw.txt --credentials sa.json --api_key EMPTY
--password_length 12 --password_dataset rockyou --token_list data/en_token_list/bpe_unigram5000/tokens.txt
--cache_key 3f9a3f9a3f9a3f9a3f9a --revision 3f9a3f9a3f9a3f9a3f9a3f9a3f9a3f9a3f9a3f9a --rdzv_id zq7wk2mx
python3 secrets.py server.key out.txt --api-key --verbose
python3 -u train.py -u a:b -p 8 -a resnet50 --user 1000:1000 --login me
apptainer exec --pwd /work a.sif wandb login --relogin
sh -c 'curl -O https://example.invalid/a && python3 -u a:b; mkdir -p out; wandb login $KEY'
sh -c 'wandb login && python3 train.py' 'mysql -p runs'
docker://ubuntu:22.04@sha256:abc git+ssh://git@example.invalid/a.git@v1 ssh://bob@host/a
https://example.invalid:8443/a.git@main hf://datasets/a/b@main /my/secret:/inside
python3 -c 'print(sorted(words, key=len)); token = next(tokens)'
sh -c 'a.py --token $HF_TOKEN' 'wandb.key=${oc.env:KEY}' 'Missing key: lr'
--model_args pretrained=gpt2,max_gen_toks=256,think_end_token='</think>',dtype=bfloat16
"""


@pytest.mark.parametrize("line", lines(ORDINARY_LINES))
def test_ordinary_arguments_stay(line):
    assert redact_command(words := shlex.split(line), {}) == words


def test_the_files_of_secrets_are_known():
    words = "--credentials a.json --password-file=b --token_file c --answer_key d.json".split()  # noqa: SIM905
    assert paths_of_secret_files({"HF_TOKEN_PATH": "e"}, words) == ["e", "b", "a.json"]


def test_a_project_names_more_secrets_or_fewer(monkeypatch):
    Path("ezpz.toml").write_text(
        'secrets = ["--pin", "LAB_*"]\nnot_secrets = ["wandb.key", "MY_TOKEN"]'
    )
    Path("below").mkdir()
    monkeypatch.chdir("below")
    words = ["--pin", "1234", "door.pin=12", "+wandb.key=loss", "--pin_memory", "2"]
    assert redact_command(words, {}) == ["--pin", HIDDEN, f"door.pin={HIDDEN}", *words[3:]]
    variables = {"LAB_DOOR": "open-sesame", "MY_TOKEN": MADE_UP}
    assert redact_variables(variables, variables) == variables | {"LAB_DOOR": HIDDEN}
    assert find_likely_secret("lab_door: open-sesame", "a.yaml") and not find_likely_secret(
        f"MY_TOKEN={MADE_UP}", ""
    )
    # Someone else's project cannot talk a rerun out of the reader's variables.
    assert may_be_secret_variable("MY_TOKEN", MADE_UP) and may_be_secret_variable("LAB_DOOR", "a")
    os.environ["EZPZ_SECRET_NAMES"] = "pin_memory"
    assert redact_command(words, {})[1::4] == ["1234", HIDDEN]


@pytest.mark.parametrize("text", ['secrets = "PIN"', 'secrets = ["a b"]', "secrets = [PIN]"])
def test_names_that_cannot_be_read_are_an_error(text):
    Path("ezpz.toml").write_text(text)
    with pytest.raises(EzpzError, match=r"ezpz\.toml.*secrets"):
        redact_command(["--pin", "1"], {})


def test_settings_are_hidden_by_name_and_by_value():
    plain = {"max_tokens": 5, "tokenizer": "gpt2", "eos_token": "</s>", "hub_token": None}
    plain |= {"think_token": 151667, "model_key": "gpt2", "keys": ["a", 1], "argv": ["--pw", 5]}
    secret = {"hfToken": "a", "credentials": {"user": "b"}, "password": 12345678, "n": ["x-known"]}
    assert redact_settings(plain | secret, ["known"]) == plain | {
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
        ("a.sh", "curl -u bob:{} https://example.invalid", True),
        ("a.py", 'run(["wandb", "login", "{}"])', True),
        ("a.py", 'os.system("curl -u bob:{} a")', True),
        ("a.py", 'API_KEYS = ["{}"]', True),
        ("a.yaml", "api_keys: [first, {}]", True),
        ("a.sh", "DB_PW={}", True),
        ("a.yaml", "password: correcthorse", True),
        ("a.xml", "<password>{}</password>", True),
        ("login.txt", "machine example.invalid login bob password {}", True),
        ("README.md", "Run wandb login beforehand, or curl -u USER:PASSWORD.", False),
        ("a.yaml", "model_key: vit_base_patch16_224\nobsm_key: X_pca", False),
        ("a.py", 'token = "{}"  # pragma: allowlist secret', False),
        ("a.py", "token = vocabulary_{}", False),
        ("a.py", 'key = "model.layers.0.weight"; PASSWORD = "password"', False),
        ("a.yaml", "api_key: YOUR_KEY_HERE\ntoken: ${{oc.env:HF_TOKEN}}\nsecret: ~/a/b1234", False),
        ("vocab.json", '{{"password": 28712345, "token": 30001234}}', False),
    ],
)
def test_what_counts_as_a_secret_in_a_file(name, line, is_found):
    finding = find_likely_secret("first\n" + line.format("3f9a" * 8), name)
    assert (finding and finding.line) == (2 if is_found else None)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "api_key:\n  {}"),
        ("a.yaml", "wandb:\n  key: >-\n    {}"),
        ("a.yaml", "api_keys:\n- {}"),
        ("a.yaml", "api_keys:  # ours\n  - first\n\n  # the lab's\n  - '{}'"),
        ("a.yaml", "tokens:\n  - {}"),
        ("a.yaml", "api_keys:\n  openai: {}"),
        ("a.yaml", "env:\n  - name: HF_TOKEN\n    value: {}"),
        ("a.yaml", "args:\n  - --api-key\n  - {}"),
        ("a.json", '{{\n  "api_keys": [\n    "a",\n    "{}"'),
        ("a.toml", 'api_keys = [\n  "{}",'),
        ("a.py", 'WANDB_API_KEY = (\n    "{}"'),
        ("a.py", 'API_KEY = \\\n    "{}"'),
        ("a.py", 'API_KEYS: list[str] = [\n    "{}",'),
        ("a.py", 'os.environ.setdefault(\n    "WANDB_API_KEY",\n    "{}",'),
        ("a.sh", "python3 a.py --api-key \\\n  {} \\"),
        ("a.sh", "curl -s \\\n  -u bob:{}"),
        ("a.sh", "wandb login \\\n  {}"),
        ("notes.txt", "My W&B key:\n{}"),
        ("notes.txt", "# wandb api key\n{}"),
    ],
)
def test_a_secret_below_its_name_is_found(name, text, newline):
    for secret in ISSUED[:3]:
        finding = find_likely_secret(f"{text.format(secret)}\nlast\n".replace("\n", newline), name)
        assert finding and finding.line == text.count("\n") + 1


def test_a_password_below_its_name_is_found_and_hidden():
    text = "db:\n  password:\n    hunter2\n  host: db01"
    assert find_likely_secret(text, "a.yaml").line == 3
    assert redact_command(["--config", text], {})[1] == text.replace("hunter2", HIDDEN)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "keys:\n  - input_ids\n  - robot0_eye_in_hand_image\nrevision: {}"),
        ("a.yaml", "special_tokens:\n  - <|reserved_special_token_10|>"),
        ("a.yaml", "api_key:\nrevision: {}"),
        ("a.yaml", "api_keys:\n  - ${{oc.env:KEY}}\n  - YOUR_KEY_HERE\ncommits:\n  - {}"),
        ("a.yaml", "credentials:\n  user: alice\n  region: us-east-1"),
        ("a.yaml", "api_keys:\n  - {}  # pragma: allowlist secret"),
        ("ezpz.toml", 'secrets = ["LAB_DOOR", "--door-code", "door_code"]'),
        ("ezpz.toml", 'secrets = [\n  "LAB_DOOR",\n  "--door-code",\n]'),
        ("a.lock", 'name = "pyjwt"\nhash = "{0}"\n"jwt": {{\n  "integrity": "sha512-{0}"'),
        ("a.txt", "pyjwt==2.1 \\\n    --hash=sha256:{}\n    # via google-auth"),
        ("a.py", 'if not password:\n    commit = "{}"'),
    ],
)
def test_other_things_below_such_a_name_are_not(name, text):
    assert not find_likely_secret(text.format("3f9a" * 10), name)
