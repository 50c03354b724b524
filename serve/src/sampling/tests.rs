//! The sampler against a plain implementation that sorts and hashes everything, and against the distribution itself.

use fastrand::Rng;
use qconv_kernels::sampling::{Draws, Sampling};
use qconv_kernels::{Inference, ROW_GROUP, Reference};

use super::*;

fn sampler(params: &SamplingParams, prompt: &[u32], reply: &[u32], masked: &[u32]) -> Sampler {
    let mut sampler = Sampler::new(params.clone(), prompt, masked.into(), None);
    reply.iter().for_each(|&token| sampler.record(token));
    sampler
}

fn choose(sampler: &Sampler, logits: &[f32], context: &[u32]) -> Option<u32> {
    sampler.choose(&mut logits.to_vec(), &Columns::all(logits.len()), context, &[])
}

fn plain_dry(dry: &Dry, history: &[u32], token: u32) -> f32 {
    let history = &history[history.len().saturating_sub(dry.window.unwrap_or(usize::MAX))..];
    let repeat = |at: usize| {
        let pairs = history[..at].iter().rev().zip(history.iter().rev());
        pairs.take_while(|(earlier, latest)| earlier == latest && !dry.breakers.contains(latest)).count()
    };
    let longest = (0..history.len()).filter(|&at| history[at] == token).map(repeat).max().unwrap_or(0);
    if longest < dry.allowed_length.max(1) || dry.breakers.contains(&token) {
        return 0.0;
    }
    dry.multiplier * dry.base.powf((longest - dry.allowed_length) as f32)
}

fn plain_penalties(params: &SamplingParams, logits: &[f32], prompt: &[u32], reply: &[u32]) -> Vec<f32> {
    let history = [prompt, reply].concat();
    let adjust = |(token, &logit): (u32, &f32)| {
        let biases = params.logit_bias.iter().filter(|(id, _)| *id == token);
        let mut logit = biases.fold(logit, |logit, (_, bias)| logit + bias);
        if !history.contains(&token) {
            return logit;
        }
        logit = if logit > 0.0 { logit / params.repetition_penalty } else { logit * params.repetition_penalty };
        let count = reply.iter().filter(|&&seen| seen == token).count() as f32;
        logit
            - params.frequency_penalty * count
            - params.presence_penalty * count.min(1.0)
            - plain_dry(&params.dry, &history, token)
    };
    (0..).zip(logits).map(adjust).collect()
}

/// The tokens that the filters leave and their probabilities, best first.
fn plain_distribution(params: &SamplingParams, logits: &[f32], excludes_top: bool) -> Vec<(u32, f64)> {
    fn normalize(tokens: &mut [(u32, f64)]) {
        let total: f64 = tokens.iter().map(|token| token.1).sum();
        tokens.iter_mut().for_each(|token| token.1 /= total);
    }
    let best = logits.iter().copied().fold(f32::MIN, f32::max);
    let weight = |logit: f32| (f64::from(logit - best) / f64::from(params.temperature)).exp();
    let mut tokens: Vec<(u32, f64)> = (0..).zip(logits.iter().map(|&logit| weight(logit))).collect();
    tokens.sort_by(|left, right| right.1.total_cmp(&left.1));
    tokens.truncate(if params.top_k == 0 { usize::MAX } else { params.top_k });
    normalize(&mut tokens);
    let mut before = 0.0;
    let least = f64::from(params.min_p) * tokens[0].1;
    tokens.retain(|token| {
        let needed = before == 0.0 || before < f64::from(params.top_p);
        before += token.1;
        needed && token.1 >= least
    });
    normalize(&mut tokens);
    if excludes_top {
        let likely = tokens.iter().filter(|token| token.1 >= f64::from(params.xtc.threshold)).count();
        tokens.drain(..likely.saturating_sub(1));
        normalize(&mut tokens);
    }
    tokens
}

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

fn random_params(rng: &mut Rng) -> SamplingParams {
    let dry = Dry {
        multiplier: pick(rng, &[0.0, 0.8, 3.0]),
        allowed_length: rng.usize(..3),
        window: pick(rng, &[None, Some(0), Some(12)]),
        breakers: (0..rng.u32(..3)).rev().collect(),
        ..Dry::default()
    };
    SamplingParams {
        temperature: pick(rng, &[0.0, 0.3, 1.0, 2.5]),
        top_k: pick(rng, &[0, 0, 1, 20, 300, 5000]),
        top_p: pick(rng, &[1.0, 1.0, 0.0, 0.5, 0.95]),
        min_p: pick(rng, &[0.0, 0.0, 0.05, 1.0]),
        presence_penalty: pick(rng, &[0.0, 1.5, -1.0]),
        frequency_penalty: pick(rng, &[0.0, 0.2]),
        repetition_penalty: pick(rng, &[1.0, 1.3]),
        dry,
        xtc: Xtc { probability: pick(rng, &[0.0, 0.5]), threshold: pick(rng, &[0.02, 0.1]) },
        logit_bias: (0..rng.usize(..3)).map(|_| (rng.u32(..8), rng.f32() * 8.0 - 4.0)).collect(),
        seed: Some(rng.u64(..)),
    }
}

/// The first few ids are the likely ones, and make up the text.
fn random_case(rng: &mut Rng) -> (Vec<f32>, Vec<u32>, Vec<u32>) {
    let logits = (0..rng.usize(8..1500)).map(|id| rng.f32() * 8.0 - if id < 6 { 1.0 } else { 6.0 }).collect();
    let mut text = |length| (0..rng.usize(1..length)).map(|_| rng.u32(..6)).collect::<Vec<_>>();
    (logits, text(30), text(8))
}

#[test]
fn agrees_with_sorting_and_hashing_everything() {
    let mut rng = Rng::with_seed(1);
    for case in 0..2000 {
        let params = random_params(&mut rng);
        let (logits, prompt, reply) = random_case(&mut rng);
        let context = [&prompt[..], &reply].concat();
        let adjusted = plain_penalties(&params, &logits, &prompt, &reply);
        let noise = Noise::new(params.seed.unwrap(), context.len());
        let scores: Vec<(u32, f64)> = if params.temperature == 0.0 {
            (0..).zip(adjusted.into_iter().map(f64::from)).collect()
        } else {
            let tokens = plain_distribution(&params, &adjusted, noise.coin() < params.xtc.probability.into());
            tokens.into_iter().map(|(id, probability)| (id, probability.ln() + noise.of(id))).collect()
        };
        let expected = scores.into_iter().max_by(|left, right| left.1.total_cmp(&right.1)).map(|(id, _)| id);
        assert_eq!(choose(&sampler(&params, &prompt, &reply, &[]), &logits, &context), expected, "{case}: {params:?}");
    }
}

#[test]
fn a_device_that_follows_the_rule_chooses_the_same_token() {
    let mut rng = Rng::with_seed(9);
    for case in 0..1000 {
        let params = SamplingParams { dry: Dry::default(), xtc: Xtc::default(), ..random_params(&mut rng) };
        let (logits, prompt, reply) = random_case(&mut rng);
        let (recorded, drafts) = reply.split_at(rng.usize(..reply.len()));
        let sampler = sampler(&params, &prompt, recorded, &[3, 7]);
        let context = [&prompt[..], recorded].concat();
        let guesses = Reference.upload(drafts.len(), 1, drafts.iter().map(|&draft| draft as f32).collect());
        let rows = &[sampler.draw(0, context.len(), 0..drafts.len())];
        let rules = &[sampler.rule()];
        let draws = Draws { rows, rules, guesses: Some(&guesses), vocabulary: logits.len(), groups: None };
        let chosen = Reference.download(&Reference.choose(Reference.upload(1, logits.len(), logits.clone()), &draws));
        let expected = sampler.choose(&mut logits.clone(), &Columns::all(logits.len()), &context, drafts);
        assert_eq!(Some(chosen.unwrap()[0] as u32), expected, "{case}: {params:?}");
    }
}

#[test]
fn a_draft_from_the_same_logits_is_the_token_itself() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..1000 {
        let params = random_params(&mut rng);
        let (mut logits, prompt, reply) = random_case(&mut rng);
        let vocabulary = logits.len();
        let groups: Vec<u32> = (0..vocabulary.div_ceil(ROW_GROUP) as u32).filter(|&at| at == 0 || rng.bool()).collect();
        let ids = groups.iter().flat_map(|&group| (group as usize * ROW_GROUP..).take(ROW_GROUP));
        // The padding would win if it were not masked.
        let mut some: Vec<f32> = ids.map(|id| logits.get(id).copied().unwrap_or(50.0)).collect();
        (0..vocabulary).filter(|id| !groups.contains(&((id / ROW_GROUP) as u32))).for_each(|id| logits[id] = -1e9);

        let token = choose(&sampler(&params, &prompt, &reply, &[]), &logits, &[&prompt[..], &reply].concat());
        let columns = Columns::of_groups(vocabulary, groups.into());
        assert_eq!(sampler(&params, &prompt, &[], &[]).choose(&mut some, &columns, &prompt, &reply), token);
    }
}

/// Pearson's statistic in standard deviations above its mean, with the unlikely tokens pooled.
fn misfit(distribution: &[(u32, f64)], counts: &[usize]) -> f64 {
    let draws: usize = counts.iter().sum();
    let mut cells = Vec::new();
    let mut pooled = (0.0, 0.0);
    let mut seen = 0;
    for &(id, probability) in distribution {
        seen += counts[id as usize];
        pooled = (pooled.0 + counts[id as usize] as f64, pooled.1 + probability * draws as f64);
        if pooled.1 >= 20.0 {
            cells.push(std::mem::take(&mut pooled));
        }
    }
    assert_eq!(seen, draws, "a token that the filters drop was sampled");
    let statistic: f64 = cells.iter().map(|(count, expected)| (count - expected).powi(2) / expected).sum();
    (statistic - cells.len() as f64) / (2.0 * cells.len() as f64).sqrt()
}

#[test]
fn samples_the_right_distribution_over_seeds_and_over_positions() {
    let mut rng = Rng::with_seed(3);
    let logits: Vec<f32> = (0..600).map(|_| 7.0 * rng.f32().powi(6)).collect();
    let plain = SamplingParams::default;
    let filtered = SamplingParams { temperature: 0.7, top_k: 40, top_p: 0.9, min_p: 0.02, ..plain() };
    let context = vec![0; 10_000];
    for (params, varies_seed) in [(plain(), true), (plain(), false), (filtered, true)] {
        let mut counts = vec![0; logits.len()];
        for draw in 0..context.len() {
            let (seed, position) = if varies_seed { (draw as u64, 5) } else { (5, draw) };
            let sampler = sampler(&SamplingParams { seed: Some(seed), ..params.clone() }, &[], &[], &[]);
            counts[choose(&sampler, &logits, &context[..position]).unwrap() as usize] += 1;
        }
        assert!(misfit(&plain_distribution(&params, &logits, false), &counts) < 4.0);
        if params.top_k == 0 {
            let warmer = SamplingParams { temperature: 1.15, ..params };
            assert!(misfit(&plain_distribution(&warmer, &logits, false), &counts) > 8.0, "the test is too weak");
        }
    }
}

#[test]
fn never_samples_an_id_without_a_token_however_extreme_the_settings() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..500 {
        let mut params = random_params(&mut rng);
        params.temperature = pick(&mut rng, &[0.0, 1e-44, 1.0, 100.0]);
        params.logit_bias = vec![(1, 100.0), (0, -100.0)];
        params.dry = Dry { multiplier: 100.0, base: 100.0, ..Dry::default() };
        params.xtc.threshold = pick(&mut rng, &[0.0, 1.0]);
        assert_eq!(params.validate(3), Ok(()));
        assert_eq!(choose(&sampler(&params, &[0; 90], &[], &[1, 2]), &[-3.0, 9.0, 9.0], &[0; 90]), Some(0));
    }
}

#[test]
fn refuses_logits_that_are_not_finite() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(choose(&sampler(&SamplingParams::greedy(), &[], &[], &[]), &[1.0, bad, 2.0], &[0]), None);
    }
}

#[test]
fn logprobs_are_the_models_own_among_ids_with_a_token() {
    let params = SamplingParams { temperature: 0.3, top_k: 1, ..SamplingParams::default() };
    let mut logits = [0.125f32, 0.5, 9.0, 0.375].map(|probability| probability.ln() + 7.0);
    let Logprobs { logprob, top } = sampler(&params, &[], &[], &[2]).logprobs(&mut logits, 0, 5);
    assert!((logprob.exp() - 0.125).abs() < 1e-6);
    assert_eq!(top.iter().map(|token| token.0).collect::<Vec<_>>(), [1, 3, 0]);
    assert!((top[1].1.exp() - 0.375).abs() < 1e-6);
}

#[test]
fn validation_names_the_field() {
    let plain = SamplingParams::default;
    let cases = [
        ("temperature", SamplingParams { temperature: f32::NAN, ..plain() }),
        ("top_p", SamplingParams { top_p: 1.5, ..plain() }),
        ("repetition_penalty", SamplingParams { repetition_penalty: 0.0, ..plain() }),
        ("dry_base", SamplingParams { dry: Dry { base: 0.5, ..Dry::default() }, ..plain() }),
        ("logit_bias", SamplingParams { logit_bias: vec![(10, 1.0)], ..plain() }),
    ];
    for (field, params) in cases {
        assert_eq!(params.validate(10).unwrap_err().field.as_deref(), Some(field));
    }
}
