"""Every loss in float64 with whole logits and autograd, written from docs/losses.md.

Each function takes the constructor's options and the call's inputs by keyword, and returns the
loss followed by the other outputs in the order in which the class returns them.
"""

import math

import torch
import torch.nn.functional as F


def sp(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def clean(values, live):
    """Masked positions may hold anything."""
    live = live.view(*live.shape, *[1] * (values.dim() - live.dim()))
    return torch.where(live, values, 0)


def logits(hidden, weight, bias=None, temperature=1.0, scale=1.0, softcap=None):
    z = F.linear(hidden, weight, bias) * scale
    return (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature


def pick(matrix, ids, live):
    return clean(matrix.gather(-1, clean(ids, live).long()[..., None])[..., 0], live)


def logp_of(hidden, weight, bias, ids, live, temperature=1.0, support_ids=None):
    z = logits(clean(hidden, live), weight, bias, temperature)
    if support_ids is not None:
        inside = (support_ids[..., None] == torch.arange(len(weight), device=z.device)).any(-2)
        z = z.masked_fill(~inside & inside.any(-1, keepdim=True) & live[..., None], -math.inf)
    return pick(z.log_softmax(-1), ids, live)


def count(live, *dim):
    return live.sum(*dim).clamp(min=1)


def everywhere(hidden):
    return torch.ones(hidden.shape[:-1], dtype=torch.bool, device=hidden.device)


def logprobs(
    hidden,
    weight,
    ids,
    bias=None,
    mask=None,
    temperature=1.0,
    logit_scale=1.0,
    softcap=None,
    outputs=("logp",),
):
    live = everywhere(hidden) if mask is None else mask != 0
    z = logits(clean(hidden, live), weight, bias, temperature, logit_scale, softcap)
    log_p = z.log_softmax(-1)
    found = {
        "logp": pick(log_p, ids, live),
        "entropy": clean(-(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1), live),
        "lse": clean(z.logsumexp(-1), live),
        "is_top1": (z.argmax(-1) == ids) & live,
        "mean_logits": clean(z.mean(-1), live).detach(),
        "log_sum_sq_probs": clean((2 * log_p).logsumexp(-1), live).detach(),
    }
    return [value for name, value in found.items() if name in outputs]


def grpo(
    _input,
    lin_weight,
    selected_token_ids,
    attention_mask,
    advantages,
    bias=None,
    ref_per_token_logps=None,
    old_per_token_logps=None,
    ref_input=None,
    ref_weight=None,
    ref_bias=None,
    vllm_is_ratio=None,
    num_items_in_batch=None,
    support_ids=None,
    beta=0.04,
    use_ref_model=True,
    epsilon_low=0.2,
    epsilon_high=0.2,
    loss_type="dapo",
    max_completion_length=None,
    importance_sampling_level="token",
    sapo_temperature_pos=1.0,
    sapo_temperature_neg=1.05,
    temperature=1.0,
    delta=None,
    use_bias_correction_kl=False,
    vespo_k_pos=2.0,
    vespo_lambda_pos=3.0,
    vespo_k_neg=3.0,
    vespo_lambda_neg=2.0,
):
    live, batch = attention_mask != 0, len(_input)

    def spread(values):
        return clean((values if values.dim() == 2 else values[:, None]).expand(live.shape), live)

    def by_sign(positive, if_so, if_not):
        return torch.where(positive, logp.new_tensor(if_so), logp.new_tensor(if_not))

    logp = logp_of(_input, lin_weight, bias, selected_token_ids, live, temperature, support_ids)
    a = spread(advantages)
    v = torch.ones_like(logp) if vllm_is_ratio is None else spread(vllm_is_ratio)
    d = logp - (logp.detach() if old_per_token_logps is None else spread(old_per_token_logps))
    lengths = count(live, 1)[:, None]
    r = (d if importance_sampling_level == "token" else d.sum(1, keepdim=True) / lengths).exp()

    clipped = torch.zeros_like(live)
    if loss_type == "cispo":
        term = -v * r.clamp(max=epsilon_high).detach() * a * logp
        clipped = (r > epsilon_high) & (a > 0)
    elif loss_type == "sapo":
        t = by_sign(a > 0, sapo_temperature_pos, sapo_temperature_neg)
        term = -v * a * 4 / t * torch.sigmoid(t * (r - 1))
    elif loss_type == "vespo":
        floor = math.log(1e-8)
        log_v = clean(v.log().clamp(floor, 20), live).sum(1, keepdim=True)
        if vllm_is_ratio is not None and vllm_is_ratio.shape != live.shape:
            log_v = log_v / lengths
        u = (d.clamp(-20, 20).sum(1, keepdim=True) + log_v).clamp(floor, 20)
        k = by_sign(a >= 0, vespo_k_pos, vespo_k_neg)
        lam = by_sign(a >= 0, vespo_lambda_pos, vespo_lambda_neg).clamp(min=1e-4)
        term = -(k * u + lam * (1 - u.exp())).exp().detach() * a * logp
    else:
        capped = r if delta is None else r.clamp(max=delta)
        term = -v * torch.minimum(capped * a, r.clamp(1 - epsilon_low, 1 + epsilon_high) * a)
        clipped = ((r < 1 - epsilon_low) & (a < 0)) | ((r > 1 + epsilon_high) & (a > 0))

    kl = torch.zeros_like(logp)
    if beta != 0 and use_ref_model:
        if ref_per_token_logps is None:
            ref = logp_of(
                ref_input, ref_weight, ref_bias, selected_token_ids, live, temperature, support_ids
            )
        else:
            ref = spread(ref_per_token_logps)
        gap = ref.detach() - logp
        kl = clean((gap.exp() - gap - 1) * (r if use_bias_correction_kl else 1), live)

    n = count(live)
    divisor = {
        "grpo": batch * lengths,
        "sapo": batch * lengths,
        "bnpo": n,
        "dr_grpo": batch * (max_completion_length or 0),
        "luspo": batch,
    }.get(loss_type, n if num_items_in_batch is None else max(float(num_items_in_batch), 1))
    loss = (clean(term + beta * kl, live) / divisor).sum()
    return [loss, *([kl.sum() / n] if beta != 0 else []), (clipped & live).double().sum() / n]


def _sequences(_input, lin_weight, target, bias, ignore_index, beta, average, reference):
    """Scores, rewards and logit sums, by sequence."""
    live = target != ignore_index

    def score(*model):
        return logp_of(*model, target, live).sum(1) / (count(live, 1) if average else 1)

    scores = score(_input, lin_weight, bias)
    rewards = beta * (scores - (score(*reference).detach() if reference else 0))
    return scores, rewards, logits(_input, lin_weight, bias).sum((1, 2))


def _paired(
    term,
    _input,
    lin_weight,
    target,
    bias=None,
    ignore_index=-100,
    beta=0.1,
    alpha=1.0,
    compute_nll_loss=True,
    average_log_prob=False,
    reference=None,
    nll_target=None,
):
    scores, rewards, sums = _sequences(
        _input, lin_weight, target, bias, ignore_index, beta, average_log_prob, reference
    )
    p = len(_input) // 2
    labels = (target if nll_target is None else nll_target)[:p]
    live = (labels != ignore_index) & compute_nll_loss
    nll = -logp_of(_input[:p], lin_weight, bias, labels, live).sum() / count(live)
    terms, *extras = term(rewards[:p], rewards[p:], scores[:p], scores[p:])
    means = [
        half.sum() / max(p * _input.shape[1] * len(lin_weight), 1) for half in (sums[:p], sums[p:])
    ]
    loss = terms.sum() / max(p, 1) + alpha * nll
    return [loss, scores[:p], scores[p:], *means, nll, rewards[:p], rewards[p:], *extras]


def dpo(
    ref_input=None,
    ref_weight=None,
    ref_bias=None,
    beta=0.1,
    compute_nll_loss=False,
    use_ref_model=True,
    loss_type="sigmoid",
    label_smoothing=0.0,
    discopop_tau=0.05,
    **rest,
):
    eps, sig = label_smoothing, torch.sigmoid

    def term(a, b, *_):
        x = a - b
        y = x / discopop_tau
        formulas = {
            "sigmoid": lambda: sp(-x),
            "hinge": lambda: (1 - x).relu(),
            "exo_pair": lambda: (
                -sig(x) * (sp(-x) + math.log(1 - eps)) - sig(-x) * (sp(x) + math.log(eps))
            ),
            "nca_pair": lambda: sp(-a) + (sp(a) + sp(b)) / 2,
            "robust": lambda: ((1 - eps) * sp(-x) - eps * sp(x)) / (1 - 2 * eps),
            "bco_pair": lambda: sp(-a) + sp(b),
            "sppo_hard": lambda: ((a - 0.5) ** 2 + (b + 0.5) ** 2) / beta**2,
            "apo_zero": lambda: sig(-a) + sig(b),
            "apo_down": lambda: sig(a) + sig(-x),
            "discopop": lambda: sig(-y) * sp(-x) + (-x - sp(-y)).exp(),
        }
        return [formulas[loss_type]()]

    reference = (ref_input, ref_weight, ref_bias) if use_ref_model else None
    return _paired(term, beta=beta, compute_nll_loss=compute_nll_loss, reference=reference, **rest)


def cpo(label_smoothing=0.0, gamma=0.0, **rest):
    def term(a, b, *_):
        x = a - b - gamma
        return [(1 - label_smoothing) * sp(-x) + label_smoothing * sp(x)]

    return _paired(term, **rest)


def simpo(gamma=0.5, **rest):
    return cpo(gamma=gamma, average_log_prob=True, **rest)


def orpo(beta=0.1, **rest):
    def odds(score):
        c = score.clamp(max=-1e-7)
        return c - (-c.expm1()).log()

    def term(_a, _b, chosen, rejected):
        y = odds(chosen) - odds(rejected)
        return [beta * sp(-y), -sp(-y).sum() / max(len(y), 1), y.sum() / max(len(y), 1)]

    return _paired(term, beta=beta, average_log_prob=True, **rest)


def kto(
    _input,
    lin_weight,
    target,
    bias=None,
    preference_labels=None,
    ref_input=None,
    ref_weight=None,
    ref_bias=None,
    kl=0.0,
    ignore_index=-100,
    beta=0.1,
    use_ref_model=False,
    average_log_prob=False,
):
    reference = (ref_input, ref_weight, ref_bias) if use_ref_model else None
    scores, rewards, sums = _sequences(
        _input, lin_weight, target, bias, ignore_index, beta, average_log_prob, reference
    )
    chosen, x = preference_labels != 0, rewards - beta * kl
    loss = torch.sigmoid(torch.where(chosen, -x, x)).sum() / max(len(x), 1)
    return [
        loss,
        *(each[side].sum() for each in (scores, sums, rewards) for side in (chosen, ~chosen)),
    ]


def _weighted_gap(log_a, log_b):
    """a * (ln a - ln b), which is 0 where a is."""
    present = log_a.exp() > 0
    log_a, log_b = clean(log_a, present), clean(log_b, present)
    return log_a.exp() * (log_a - log_b)


def _jensen_shannon(log_q, log_p, beta):
    if beta in (0, 1):
        return (_weighted_gap(log_q, log_p) if beta else _weighted_gap(log_p, log_q)).sum(-1)
    log_q, log_p = log_q.clamp(min=-1e30), log_p.clamp(min=-1e30)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    return (beta * _weighted_gap(log_p, log_m) + (1 - beta) * _weighted_gap(log_q, log_m)).sum(-1)


def _distil(
    row,
    student_input,
    student_weight,
    teacher_input,
    teacher_weight,
    true_labels,
    student_bias=None,
    teacher_bias=None,
    weight_hard_loss=0.5,
    weight_soft_loss=0.5,
    beta=0.5,
    ignore_index=-100,
    temperature=1.0,
    return_soft_hard_loss=False,
):
    live = true_labels != ignore_index
    s = logits(clean(student_input, live), student_weight, student_bias)
    t = logits(clean(teacher_input, live), teacher_weight, teacher_bias).detach()
    hard = -pick(s.log_softmax(-1), true_labels, live).sum() / count(live)
    s = F.pad(s, (0, t.shape[1] - s.shape[1]))
    soft = row(s[live] / temperature, t[live] / temperature, beta).sum() / count(live)
    loss = weight_hard_loss * hard + weight_soft_loss * soft
    return [loss, soft, hard] if return_soft_hard_loss else [loss]


def distil_jsd(**arguments):
    return _distil(
        lambda s, t, beta: _jensen_shannon(s.log_softmax(-1), t.log_softmax(-1), beta), **arguments
    )


def distil_cosine(**arguments):
    def row(s, t, beta):
        return beta * (1 - (F.normalize(s, dim=-1) * F.normalize(t, dim=-1)).sum(-1))

    return _distil(row, **arguments)


def divergence(
    student_hidden,
    student_weight,
    teacher_hidden,
    teacher_weight,
    student_bias=None,
    teacher_bias=None,
    mask=None,
    beta=0.5,
    temperature=1.0,
    student_logit_scale=1.0,
    student_softcap=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
):
    live = everywhere(student_hidden) if mask is None else mask != 0
    s = logits(
        clean(student_hidden, live),
        student_weight,
        student_bias,
        temperature,
        student_logit_scale,
        student_softcap,
    )
    log_q = F.pad(s, (0, len(teacher_weight) - len(student_weight))).log_softmax(-1)
    log_p = logits(
        clean(teacher_hidden, live),
        teacher_weight,
        teacher_bias,
        temperature,
        teacher_logit_scale,
        teacher_softcap,
    ).log_softmax(-1)
    entropy = -(log_q.exp() * log_q.clamp(min=-1e30)).sum(-1).detach()
    return [clean(_jensen_shannon(log_q, log_p.detach(), beta), live), clean(entropy, live)]


def _live(matrix, shift_labels, ignore_index):
    return everywhere(matrix) if shift_labels is None else shift_labels != ignore_index


def linear_jsd(
    student_input,
    student_weight,
    teacher_input,
    teacher_weight,
    shift_labels=None,
    jsd_beta=0.5,
    ignore_index=-100,
    temperature=1.0,
):
    live = _live(student_input, shift_labels, ignore_index)
    rows, _ = divergence(
        student_input,
        student_weight,
        teacher_input,
        teacher_weight,
        mask=live,
        beta=jsd_beta,
        temperature=temperature,
    )
    return [rows.sum() / count(live)]


def cross_entropy(
    _input,
    target,
    weight=None,
    ignore_index=-100,
    lse_square_scale=0.0,
    label_smoothing=0.0,
    reduction="mean",
    softcap=None,
    return_z_loss=False,
    use_token_scaling=False,
    return_token_accuracy=False,
    return_predicted_tokens=False,
):
    live, vocab = target != ignore_index, _input.shape[1]
    z = clean(_input, live)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    log_p = z.log_softmax(-1)
    logp = pick(log_p, target, live)
    weights = z.new_ones(vocab) if weight is None else weight
    own = clean(weights[clean(target, live).long()], live)
    entropy = -(1 - label_smoothing) * own * logp
    if label_smoothing:
        entropy = entropy - clean(label_smoothing / vocab * (weights * log_p).sum(-1), live)
    z_loss = clean(lse_square_scale * z.logsumexp(-1) ** 2, live)
    if use_token_scaling:
        entropy, z_loss = entropy * logp.exp().detach(), z_loss * logp.exp().detach()
    predicted = torch.where(live, z.argmax(-1), -1)
    accuracy = ((predicted == target) & live).double()
    if reduction != "none":
        entropy, z_loss, accuracy = entropy.sum(), z_loss.sum(), accuracy.sum() / count(live)
    if reduction == "mean":
        entropy, z_loss = entropy * (1 / own.sum() if own.sum() else 0), z_loss / count(live)
    extras = zip(
        (return_z_loss, return_token_accuracy, return_predicted_tokens),
        (z_loss, accuracy, predicted),
        strict=True,
    )
    return [entropy + z_loss, *(value for wanted, value in extras if wanted)]


def linear_cross_entropy(
    lin_weight, _input, target, bias=None, ce_weight=None, ignore_index=-100, **rest
):
    z = logits(clean(_input, target != ignore_index), lin_weight, bias)
    return cross_entropy(z, target, ce_weight, ignore_index, **rest)


def _reduce(terms, live, reduction):
    terms = clean(terms, live)
    divisors = {"sum": 1, "batchmean": count(live), "mean": count(live) * terms.shape[1]}
    return [terms if reduction == "none" else terms.sum() / divisors[reduction]]


def kl_div(y_pred, y_true, eps=1e-10, reduction="mean", log_target=False):
    if log_target:
        terms = _weighted_gap(y_true, y_pred)
    else:
        terms = y_true * (y_true.clamp(min=eps).log() - clean(y_pred, y_true != 0))
    return _reduce(terms, everywhere(y_pred), reduction)


def jsd(log_q, log_p, shift_labels=None, beta=0.5, ignore_index=-100):
    live = _live(log_q, shift_labels, ignore_index)
    return [_jensen_shannon(log_q[live], log_p[live], beta).sum() / count(live)]


def tvd(p, q, shift_labels=None, reduction="batchmean", ignore_index=-100):
    live = _live(p, shift_labels, ignore_index)
    return _reduce((clean(p, live) - clean(q, live)).abs() / 2, live, reduction)


def linear_kl_div(
    student_input,
    student_weight,
    target,
    shift_labels=None,
    reduction="batchmean",
    ignore_index=-100,
    temperature=1.0,
    eps=1e-10,
):
    live = _live(student_input, shift_labels, ignore_index)
    log_q = logits(clean(student_input, live), student_weight, None, temperature).log_softmax(-1)
    return _reduce(kl_div(log_q, clean(target, live), eps, "none")[0], live, reduction)


def ce_tvd(student_logits, teacher_logits, target, ignore_index=-100):
    live = target != ignore_index
    log_q, log_p = (clean(z, live).log_softmax(-1) for z in (student_logits, teacher_logits))
    return [-pick(log_q, target, live), (log_q.exp() - log_p.exp()).abs().sum(-1) / 2]


def _given_top_k(log_p, ids, given, live):
    """The model's and the given log-probabilities of the ids, which are -inf where they pad or
    repeat, and the model's probability of all other tokens."""
    ids = torch.where(live[..., None], ids.long(), -1)
    repeats = (ids[..., :, None] == ids[..., None, :]).tril(-1).any(-1)
    counted = (ids >= 0) & ~repeats
    own = torch.where(counted, log_p.gather(-1, ids.clamp(min=0)), -math.inf)
    inside = torch.zeros_like(log_p).scatter_add(-1, ids.clamp(min=0), counted.double()) > 0
    return own, torch.where(counted, given, -math.inf), clean(log_p.exp(), ~inside).sum(-1)


def top_k_distillation(
    student_input,
    student_weight,
    teacher_ids,
    teacher_logp,
    shift_labels=None,
    student_bias=None,
    teacher_rest_logp=None,
    beta=0.5,
    ignore_index=-100,
    temperature=1.0,
    reduction="mean",
    eps=1e-10,
):
    live = _live(student_input, shift_labels, ignore_index)
    z = logits(clean(student_input, live), student_weight, student_bias, temperature)
    log_q, log_p, rest = _given_top_k(z.log_softmax(-1), teacher_ids, teacher_logp, live)
    if teacher_rest_logp is None:
        teacher_rest_logp = (1 - log_p.exp().sum(-1)).clamp(min=eps).log()
    has_rest = live & (rest > 0)
    rests = (torch.where(has_rest, rest, 1).log(), teacher_rest_logp)
    log_q, log_p = (
        torch.cat([ids, torch.where(has_rest, others, -math.inf)[..., None]], -1)
        for ids, others in zip((log_q, log_p), rests, strict=True)
    )
    rows = _jensen_shannon(log_q, log_p, beta)
    return [{"none": rows, "sum": rows.sum(), "mean": rows.sum() / count(live)}[reduction]]


def score_centering(
    _input,
    lin_weight,
    selected_token_ids,
    attention_mask,
    advantages,
    sampler_token_logps,
    sampler_topk_ids,
    sampler_topk_logps,
    bias=None,
    num_items_in_batch=None,
    score_center=True,
    correction=None,
    temperature=1.0,
    eps=1e-6,
):
    """The expectation runs over the whole vocabulary, with the sampler's rest filled in."""
    live = attention_mask != 0
    a = clean((advantages if advantages.dim() == 2 else advantages[:, None]).expand_as(live), live)
    log_p = logits(clean(_input, live), lin_weight, bias, temperature).log_softmax(-1)

    def weight(ratio):
        if correction is None:
            return torch.ones_like(ratio)
        low, high, outside, sign = correction
        inside = (ratio >= low) & (ratio <= high)
        if sign == "ppo":
            inside = torch.where(a[..., None] >= 0, ratio <= high, (ratio >= low) & (ratio <= 3))
        return torch.where(inside, ratio, ratio.clamp(low, high) if outside == "clamp" else 0)

    logp = pick(log_p, selected_token_ids, live)
    with torch.no_grad():
        p = log_p.exp()
        own, given, rest = _given_top_k(log_p, sampler_topk_ids, sampler_topk_logps, live)
        their_rest = 1 - given.exp().sum(-1)
        rho = their_rest.clamp(min=0) / rest.clamp(min=eps)
        spare = p.shape[-1]  # a column for padding and repeats
        columns = torch.where(own > -math.inf, sampler_topk_ids.long(), spare)
        q = F.pad(rho[..., None] * p, (0, 1)).scatter(-1, columns, given.exp())[..., :-1]
        mass = clean(q * weight(p / q), q > 0)
        ratio = (logp - clean(sampler_token_logps, live)).clamp(-20, 20).exp()
        w = weight(ratio[..., None])[..., 0]
        kl = _weighted_gap(given, own).sum(-1) + their_rest * rho.clamp(min=1e-9).log()
        means = [-(p * log_p.clamp(min=-1e30)).sum(-1), kl, (w == 0).double()]
    score = w * logp - ((mass * clean(log_p, mass > 0)).sum(-1) if score_center else 0)
    items = count(live) if num_items_in_batch is None else max(float(num_items_in_batch), 1)
    return [-(a * score).sum() / items, *(clean(each, live).sum() / count(live) for each in means)]


BY_NAME = {
    "logprobs": logprobs,
    "divergence": divergence,
    "FusedLinearGRPOLoss": grpo,
    "FusedLinearDPOLoss": dpo,
    "FusedLinearCPOLoss": cpo,
    "FusedLinearSimPOLoss": simpo,
    "FusedLinearORPOLoss": orpo,
    "FusedLinearKTOLoss": kto,
    "FusedLinearJSDLoss": distil_jsd,
    "FusedLinearCosineSimilarityLoss": distil_cosine,
    "FusedLinearJSD": linear_jsd,
    "FusedLinearCrossEntropyLoss": linear_cross_entropy,
    "CrossEntropyLoss": cross_entropy,
    "KLDIVLoss": kl_div,
    "JSD": jsd,
    "TVDLoss": tvd,
    "FusedLinearKLDivLoss": linear_kl_div,
    "FusedCETVDLoss": ce_tvd,
    "FusedLinearTopKDistillationLoss": top_k_distillation,
    "FusedLinearScoreCenteringLoss": score_centering,
}
