//! What the user could change about a model that does not fit, or not wholly on the cards.

use std::fmt;

use qconv_kernels::KvType;

use super::{Needs, Planner, Split, largest_fit, last_that};

const CONTEXT_STEP: usize = 256;
/// About the smallest size that a model can be given.
const LEAST_BITS: f64 = 2.75;

type Change = (&'static str, fn(&mut Needs));

const CHANGES: [Change; 6] = [
    ("--kv-cache q8", |needs| needs.kv_type = KvType::Q8),
    ("--parallel 1", |needs| needs.parallel = 1),
    ("--prompt-cache 0", |needs| needs.prompt_cache = 0),
    ("--image-tokens 0", |needs| needs.image_tokens = 0),
    ("--draft 0", |needs| needs.mtp = false),
    ("--split layer", |needs| needs.split = Split::Layer),
];

impl Planner<'_> {
    pub(super) fn options_to_avoid_offload(&self, context: usize) -> Vec<String> {
        self.options(context, |planner, context| planner.fits(0, planner.pools(context)))
    }

    pub(super) fn misfit(&self, context: usize) -> String {
        let (scale, needs) = (self.scale(), self.needs);
        let all = self.footprints(0, self.pools(context));
        let needed = all[..scale.cards.len()].iter().map(|card| card.total() + card.margin).sum();
        let free = Bytes(scale.cards.iter().map(|card| card.memory).sum());
        let host = needs.host_memory.map(|bytes| format!(" and {} on the host", Bytes(bytes))).unwrap_or_default();
        let home = &self.footprints(self.most_offload(), self.pools(context))[0];
        let home = (!home.fits()).then(|| format!("; {} alone needs {}", home.name, Bytes(home.total() + home.margin)));

        let options = self.options(context, |planner, context| planner.least_offload(planner.pools(context)).is_some());
        let hint = match options.is_empty() {
            true => "no option makes it fit; use a smaller model, or --device cpu".to_owned(),
            false => format!("each of these would fit: {}", options.join("; ")),
        };
        format!(
            "with a context of {context} tokens the model needs {}, and {free} is free on the cards{host}{}\nhint: {hint}",
            Bytes(needed),
            home.unwrap_or_default()
        )
    }

    /// Each alone reaches the `goal`, which a plan for `context` misses.
    fn options(&self, context: usize, goal: fn(&Planner, usize) -> bool) -> Vec<String> {
        let (scale, needs) = (self.scale(), self.needs);
        let reaches = |changes: &[Change], context: usize| {
            let mut needs = needs.clone();
            changes.iter().for_each(|(_, change)| change(&mut needs));
            Planner::new(scale.architecture, scale.sizes, scale.cards, &needs).is_ok_and(|plan| goal(&plan, context))
        };
        let mut options = Vec::new();
        if context > CONTEXT_STEP && reaches(&[], CONTEXT_STEP) {
            let steps = last_that(1, context / CONTEXT_STEP, |steps| reaches(&[], CONTEXT_STEP * steps));
            options.push(format!("--context {}", CONTEXT_STEP * steps));
        }
        let single: Vec<_> = CHANGES.iter().filter(|&&change| reaches(&[change], context)).collect();
        options.extend(single.iter().map(|(option, _)| option.to_string()));
        if single.is_empty() && reaches(&CHANGES, context) {
            // All together do it, so those that can be spared are left out.
            let mut together = CHANGES.to_vec();
            for index in (0..CHANGES.len()).rev() {
                let spared = together.remove(index);
                if !reaches(&together, context) {
                    together.insert(index, spared);
                }
            }
            options.push(together.iter().map(|&(option, _)| option).collect::<Vec<_>>().join(" "));
        }
        let smaller = largest_fit(scale.architecture, scale.cards, needs).ok().flatten();
        let smaller = smaller.filter(|&bits| bits >= LEAST_BITS);
        options.extend(smaller.map(|bits| format!("a model made with `qconv quantize --fit` ({bits} bits)")));
        options
    }
}

struct Bytes(usize);

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = if self.0 >= 1 << 30 { (30, "GiB") } else { (20, "MiB") };
        write!(formatter, "{:.2} {unit}", self.0 as f64 / f64::from(1 << shift))
    }
}
