"""AdamMini does what is expected of a torch optimiser."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.optim import lr_scheduler

from offprints.adam_mini import AdamMini, plan
from offprints.shared.errors import InputError

pytestmark = pytest.mark.filterwarnings("error:Adam-mini guessed")

INPUTS = torch.randn(8, 5, 3, 8, generator=torch.Generator().manual_seed(0))


def network(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 12, dropout=0).to(device, dtype)


def loss_of(model, step):
    inputs = INPUTS[step].to(next(model.parameters()))
    return (model(inputs) - inputs.flip(0)).square().mean()


def train(model, optimizer, steps, schedule=None):
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
    return model


def trained(steps=4, **options):
    model = network()
    return train(model, AdamMini(model, 0.01, **options), range(steps))


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_module_is_its_parameters_with_no_decay_on_biases_and_norms():
    model = network()
    groups = [
        {"params": [(n, p) for n, p in model.named_parameters() if p.ndim == 2]},
        {"params": [(n, p) for n, p in model.named_parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    train(model, AdamMini(groups, 0.01, weight_decay=0.5, plan=plan(model)), range(4))
    assert_same(model, trained(weight_decay=0.5))
    assert not torch.equal(model.linear1.weight, trained().linear1.weight)


def test_a_twins_plan_is_matched_by_name_and_anothers_is_refused():
    with torch.device("meta"):
        twin = nn.TransformerEncoderLayer(8, 2, 12)
    assert_same(trained(weight_decay=0.5, plan=plan(twin)), trained(weight_decay=0.5))
    with pytest.raises(InputError, match="another model: it has no linear1"):
        AdamMini(wider(), plan=plan(twin))


def test_groups_are_the_callers_own_and_can_be_passed_on():
    model = network()
    groups = AdamMini(model, weight_decay=0.5).param_groups
    optimizer = AdamMini(groups, plan=plan(model))
    groups[0]["lr"] = 0.01
    assert_same(train(model, optimizer, range(4)), trained(weight_decay=0.5))
    with pytest.raises(InputError, match="maximize"):
        AdamMini([{"params": model.parameters(), "maximize": True}], plan=plan(model))


def test_a_step_on_fake_tensors_leaves_nothing_behind():
    def step():
        layer = nn.MultiheadAttention(14, 7)
        layer.in_proj_weight.grad = torch.ones_like(layer.in_proj_weight)
        AdamMini(layer, backend="torch").step()
        return layer.in_proj_weight

    with FakeTensorMode():
        step()
    assert step().isfinite().all()


def test_bare_parameters_get_a_guess_and_a_warning():
    layer = nn.Linear(3, 4)
    with pytest.warns(UserWarning, match="guessed the blocks of 2 parameters.*no plan"):
        optimizer = AdamMini(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    assert [len(state["exp_avg_sq"]) for state in optimizer.state.values()] == [4, 4]


def test_a_parameter_without_a_gradient_neither_decays_nor_ages():
    layer = nn.Linear(2, 2)
    before = layer.weight.clone()
    optimizer = AdamMini(layer, lr=0.1, weight_decay=0.5)
    layer.bias.grad = torch.ones(2)
    optimizer.step()
    assert torch.equal(layer.weight, before)
    layer.weight.grad = torch.ones(2, 2)
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in layer.parameters()] == [1, 2]
    torch.testing.assert_close(layer.weight, 0.95 * before - 0.1)


def test_a_schedule_moves_the_rate_and_the_momentum_as_for_adamw():
    ours, theirs = network(torch.float64), network(torch.float64)
    by_entry = plan(ours, overrides={"*": "entry"})
    for model, optimizer in [
        (ours, AdamMini(ours, torch.tensor(0.1, dtype=torch.float64), plan=by_entry)),
        (theirs, torch.optim.AdamW(theirs.parameters(), weight_decay=0)),
    ]:
        train(model, optimizer, range(6), lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-8, rtol=0)


def test_a_group_added_later_has_its_own_settings_and_blocks():
    model, other = network(), nn.MultiheadAttention(8, 2)
    optimizer = AdamMini(model.linear1.parameters(), plan=plan(model))
    optimizer.add_param_group({"params": model.self_attn.parameters(), "lr": 0})
    optimizer.add_param_group({"params": other.in_proj_weight, "plan": plan(other)})
    other.in_proj_weight.grad = torch.ones(24, 8)
    train(model, optimizer, [0])
    for attention in (model.self_attn, other):
        assert len(optimizer.state[attention.in_proj_weight]["exp_avg_sq"]) == 2 + 2 + 8
    assert_same(model.self_attn, network().self_attn)
    assert through_a_file(optimizer.state_dict())["param_groups"][1]["lr"] == 0
    with pytest.warns(UserWarning, match="the plan's model does not hold them"):
        optimizer.add_param_group({"params": other.out_proj.weight})


def test_a_closure_is_run_with_gradients_on():
    model = network()
    optimizer = AdamMini(model, 0.01)

    def closure():
        (loss := loss_of(model, 0)).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == pytest.approx(loss_of(network(), 0).item(), rel=1e-5)
    assert_same(model, trained(1))


def test_a_grad_scaler_unscales_and_skips_an_overflow(device):
    model, plain = network(device=device), network(device=device)
    optimizer, scaler = AdamMini(model, 0.01), torch.amp.GradScaler(device, init_scale=1024)
    for step, factor in [(0, 1), (7, torch.inf), (1, 1)]:
        scaler.scale(loss_of(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_same(model, train(plain, AdamMini(plain, 0.01), range(2)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(clone):
    model = network()
    optimizer = AdamMini(model, 0.01, momentum_dtype=torch.float64)
    train(model, optimizer, range(2))
    twin, its_optimizer = clone((model, optimizer))
    assert_same(train(twin, its_optimizer, [2, 3]), trained(momentum_dtype=torch.float64))
    assert_same(model, trained(2, momentum_dtype=torch.float64))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.float16, {"momentum_dtype": torch.float32}),
        (torch.bfloat16, {"momentum": "int8"}),
        (torch.float32, {"momentum": "int8", "hidden": "muon"}),
    ],
)
def test_a_resumed_run_is_an_unbroken_one(dtype, options, device):
    model = network(dtype, device)
    optimizer = AdamMini(model, 0.01, eps=1e-4, weight_decay=0.2, **options)
    twin = copy.deepcopy(train(model, optimizer, range(3)))
    resumed = AdamMini(twin, **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    states = [instance.state_dict()["state"] for instance in (resumed, optimizer)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert states[0][1]["exp_avg_sq"].dtype == torch.float32
    assert_same(train(twin, resumed, [3, 4]), train(model, optimizer, [3, 4]))


def test_the_first_format_loads():
    layer = nn.Linear(2, 4, bias=False)
    nn.init.zeros_(layer.weight)
    settings = {"lr": 1.0, "betas": (0.5, 0.5), "eps": 0.0, "weight_decay": 0.0, "params": [0]}
    ours = {"partitions": ["[[4,2],[0],[[2,2]]]"], "decays": [True], "adam_mini_format": 1}
    state = {"step": 1, "exp_avg": torch.ones(4, 2), "exp_avg_sq": torch.tensor([1.5, 6])}
    optimizer = AdamMini(layer)
    with pytest.warns(UserWarning, match="cuts 1 parameters into other blocks"):
        optimizer.load_state_dict({"state": {0: state}, "param_groups": [settings | ours]})
    layer.weight.grad = torch.zeros(4, 2)
    optimizer.step()
    torch.testing.assert_close(layer.weight[:, 0], -torch.tensor([2, 2, 1, 1]) / 3)


def test_a_checkpoint_takes_on_the_optimisers_kind_of_momentum():
    model = network()
    full, int8, back = AdamMini(model), AdamMini(model, momentum="int8"), AdamMini(model)
    train(model, full, range(2))
    int8.load_state_dict(through_a_file(full.state_dict()))
    back.load_state_dict(through_a_file(int8.state_dict()))
    assert int8.state[model.linear1.weight]["exp_avg_int8"].dtype == torch.int8
    for p in model.parameters():
        expected, found = full.state[p], back.state[p]
        half_a_code = expected["exp_avg"].abs().amax(-1, keepdim=True) / 253
        assert ((found["exp_avg"] - expected["exp_avg"]).abs() <= half_a_code).all()
        assert torch.equal(found["exp_avg_sq"], expected["exp_avg_sq"])
    train(model, int8, [2])


def test_muon_takes_over_from_adamw_but_does_not_hand_back():
    saved, model = checkpoint(torch.optim.AdamW), network()
    muon = AdamMini(model, hidden="muon")
    muon.load_state_dict(saved)
    state = muon.state[model.linear1.weight]
    assert state.keys() == {"step", "exp_avg"}
    assert torch.equal(state["exp_avg"], saved["state"][4]["exp_avg"])
    train(model, muon, [1])
    with pytest.raises(InputError, match='Build it with hidden="muon"'):
        AdamMini(model).load_state_dict(muon.state_dict())


@pytest.mark.parametrize("options", [{"fused": True}, {"fused": False}, {"foreach": True}], ids=str)
def test_adamws_choices_of_implementation_give_the_same_step(options):
    found, expected = trained(1, eps=1e-4, **options), trained(1, eps=1e-4)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_what_a_model_names_in_no_weight_decay_does_not_decay():
    class Vision(nn.Module):
        def __init__(self):
            super().__init__()
            self.cls_token = nn.Parameter(torch.ones(4))
            self.layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3))

        def no_weight_decay(self):
            return {"cls_token", "layers.0", "*.2.weight"}

    model = nn.Sequential(Vision())
    for p in model.parameters():
        nn.init.ones_(p).grad = torch.zeros_like(p)
    AdamMini(model, lr=0.5, weight_decay=1).step()
    assert [p.mean().item() for p in model.parameters()] == [1, 1, 0.5, 1]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (lambda: {"1.weight"}, [0.5, 1]),
        (lambda: {"2.weight"}, [1, 0.5]),  # The second name of a tied weight.
        (lambda: "1.*", [0.5, 1]),
        (lambda: None, [0.5, 0.5]),
        (["1"], [0.5, 1]),
    ],
)
def test_no_weight_decay_may_be_set_on_one_model(listed, expected):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    model[2].weight, model.no_weight_decay = model[0].weight, listed
    for p in model.parameters():
        nn.init.ones_(p).grad = torch.zeros_like(p)
    AdamMini(model, lr=0.5, weight_decay=1).step()
    assert [p.mean().item() for p in model.parameters()] == expected


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_int8_goes_on_after_the_model_changes_dtype(dtypes):
    model = network(dtypes[0])
    optimizer = AdamMini(model, eps=1e-4, momentum="int8")
    train(model, optimizer, [0])
    train(model.to(dtypes[1]), optimizer, [1])
    found, expected = model.to(dtypes[0]), network(dtypes[0])
    train(expected, AdamMini(expected, eps=1e-4, momentum="int8"), [0, 1])
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "option",
    [{"momentum_dtype": torch.float32}, {"stochastic_rounding": False}, {"backend": "torch"}],
    ids=str,
)
def test_a_group_cannot_set_what_holds_for_all(option):
    model = network()
    with pytest.raises(InputError, match="holds for all"):
        AdamMini([{"params": model.parameters(), **option}], plan=plan(model))


@pytest.mark.parametrize("name", ["fused", "stochastic_rounding"])
def test_a_switch_given_as_text_is_refused(name):
    with pytest.raises(InputError, match=f"`{name}` is 'false'"):
        AdamMini(network(), **{name: "false"})


def test_load_hooks_see_the_state():
    model, seen = network(), []
    optimizer = AdamMini(model)
    train(model, optimizer, [0])
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda self: seen.append(len(self.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [12, 12]


@pytest.mark.parametrize("single", [False, True])
def test_adamws_checkpoint_becomes_the_state_that_the_same_gradients_give(single):
    model, twin = network(torch.float64), network(torch.float64)
    adamw = torch.optim.AdamW(model.parameters(), 0.02, (0.8, 0.9), weight_decay=0.1)
    blocks = plan(twin, single_value_block=single)
    mini = AdamMini(twin.parameters(), 0.02, (0.8, 0.9), weight_decay=0.1, plan=blocks)
    for step in range(4):
        loss_of(model, step).backward()
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            q.grad = p.grad
        adamw.step(), mini.step(), adamw.zero_grad()

    converted = AdamMini(twin, plan=blocks)
    converted.load_state_dict(through_a_file(adamw.state_dict()))
    found, expected = converted.state_dict(), mini.state_dict()
    torch.testing.assert_close(found["state"], expected["state"], atol=1e-15, rtol=1e-12)
    assert found["param_groups"] == expected["param_groups"]


def test_an_old_checkpoint_that_may_be_adams_is_refused_until_it_says():
    saved = checkpoint(torch.optim.AdamW)
    del saved["param_groups"][0]["decoupled_weight_decay"]
    optimizer = AdamMini(network())
    with pytest.raises(InputError, match='set "decoupled_weight_decay" to True'):
        optimizer.load_state_dict(saved)
    saved["param_groups"][0]["weight_decay"] = 0  # Then the two are the same.
    optimizer.load_state_dict(saved)
    assert len(optimizer.state) == 12


def checkpoint(make, model=None):
    model = model or network()
    train(model, optimizer := make(model.parameters()), [0])
    return optimizer.state_dict()


def wider():
    return nn.TransformerEncoderLayer(8, 2, 16)


def newer():
    saved = AdamMini(network()).state_dict()
    saved["param_groups"][0]["adam_mini_format"] += 1
    return saved


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (lambda: checkpoint(lambda p: torch.optim.AdamW(p, amsgrad=True)), "amsgrad"),
        (lambda: checkpoint(lambda p: torch.optim.AdamW(p, maximize=True)), "maximize"),
        (lambda: checkpoint(lambda p: torch.optim.Adam(p, weight_decay=0.1)), "L2 decay"),
        (lambda: checkpoint(lambda p: torch.optim.SGD(p, momentum=0.9)), "neither"),
        (lambda: checkpoint(torch.optim.AdamW, wider()), "parameter 4 of group 0"),
        (lambda: AdamMini(wider()).state_dict(), "another model"),
        (lambda: AdamMini(nn.Linear(2, 2)).state_dict(), "same groups"),
        (network().state_dict, "no optimiser's state"),
        (newer, "version 3"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(saved, words):
    model = network()
    optimizer = AdamMini(model, 0.01)
    train(model, optimizer, range(2))
    with pytest.raises(InputError, match=words):
        optimizer.load_state_dict(saved())
    assert_same(train(model, optimizer, [2, 3]), trained())


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"momentum": "int8", "hidden": "muon"})],
)
def test_stepping_in_the_backward_pass_gives_the_same_weights_and_keeps_no_gradient(
    dtype, options, device
):
    def start():
        model = nn.Sequential(*[network(dtype, device)] * 2)  # One layer, used twice.
        optimizer = AdamMini(model, 0.01, weight_decay=0.1, **options)
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, schedule = start()
    with optimizer.step_in_backward():
        optimizer.load_state_dict(optimizer.state_dict())
        for step in range(3):
            loss_of(model, step).backward()
            assert all(p.grad is None for p in model.parameters())
            optimizer.step(), schedule.step()
        with pytest.raises(InputError, match="already"):
            optimizer.step_in_backward()
    loss_of(model, 3).backward()
    assert all(p.grad is not None for p in model.parameters())

    plain, optimizer, schedule = start()
    assert_same(model, train(plain, optimizer, range(3), schedule))


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"betas": (0.9, 1)},
        {"betas": (0.9,)},
        {"eps": -1},
        {"weight_decay": -1},
        {"weight_decay": True},
        {"lr": torch.tensor(-1.0)},
        {"backend": "cuda"},
        {"momentum": 0.9},
        {"momentum": "int8"},  # A row of two weights gains nothing.
        {"hidden": "Muon"},
        {"momentum_dtype": torch.bfloat16, "momentum": "int8"},
        {"fused": True, "backend": "torch"},
        {"fused": False, "backend": "numba"},
        {"momentum_dtype": torch.int8},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(InputError, match=f"^`{next(iter(options))}` is "):
        AdamMini(nn.Linear(2, 2), **options)


def flatten_like_deepspeed(layer, optimizer):
    optimizer.param_groups[0]["params"] = [nn.Parameter(torch.zeros(9))]


def flatten_like_fsdp1(layer, optimizer):
    layer.weight.grad, layer.weight.data = None, layer.weight.data.flatten()
    layer.weight.grad = torch.ones(6)


def mark_like_zero3(layer, optimizer):
    layer.weight.ds_id = 0


def make_sparse(layer, optimizer):
    layer.weight.grad = layer.weight.grad.to_sparse()


def shorten_state(layer, optimizer):
    optimizer.state[layer.weight]["exp_avg_sq"] = torch.zeros(1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (flatten_like_deepspeed, "FSDP2"),
        (flatten_like_fsdp1, "FSDP2"),
        (mark_like_zero3, "FSDP2"),
        (make_sparse, "sparse"),
        (shorten_state, "other shapes"),
    ],
)
def test_what_cannot_be_stepped_is_refused_before_any_weight_moves(change, words):
    layer = nn.Linear(2, 3)
    optimizer = AdamMini([layer.bias, layer.weight], plan=plan(layer))
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    bias = layer.bias.clone()
    change(layer, optimizer)
    with pytest.raises(InputError, match=words):
        optimizer.step()
    assert torch.equal(layer.bias, bias)
    assert optimizer.state[layer.bias]["step"] == 1


def test_a_kernel_for_another_device_is_refused():
    layer = nn.Linear(2, 2, device="meta")
    layer.weight.grad = torch.ones_like(layer.weight)
    with pytest.raises(InputError, match="needs cpu tensors"):
        AdamMini(layer, backend="numba").step()


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_an_empty_parameter_is_left_alone(backend, device):
    layer = nn.Linear(0, 2, device=device)
    layer(torch.ones(0, device=device)).sum().backward()
    AdamMini(layer, 0.5, backend=backend).step()
    assert layer.bias.tolist() == pytest.approx([-0.5, -0.5])
