//! What the user could change about a model that does not fit, or not wholly on the GPUs.

use qconv_error::{Error, error};
use qconv_kernels::KvType;

use super::{Planner, ServingNeeds, Sizes, Split, fewest, largest_fit, last_that};

const CONTEXT_STEP: usize = 256;

/// A way to make a model that fits: its flags, its sizes, and about the fewest bits that it can give.
type Fitting = (&'static str, fn(f64) -> Sizes<'static>, f64);

const FITTINGS: [Fitting; 2] = [("--fit", Sizes::Bits, 2.75), ("--fit --codec trellis", Sizes::TrellisBits, 2.0)];

type Change = (&'static str, fn(&mut ServingNeeds));

const CHANGES: [Change; 7] = [
    ("--kv-cache q8", |needs| needs.kv_type = KvType::Q8),
    ("--kv-cache q4", |needs| needs.kv_type = KvType::Q4),
    ("--parallel 1", |needs| needs.parallel = Some(1)),
    ("--prompt-cache 0", |needs| needs.prompt_cache = 0),
    ("--image-tokens 0", |needs| needs.image_tokens = 0),
    ("--draft 0", |needs| needs.mtp = false),
    ("--split layer", |needs| needs.split = Split::Layer),
];

impl Planner<'_> {
    pub(super) fn options_to_avoid_offload(&self, context: usize) -> Vec<String> {
        self.options(context, |planner, context| planner.holds(context))
    }

    pub(super) fn misfit(&self, context: usize) -> Error {
        let estimator = self.estimator();
        let all = self.footprints(0, self.pools(context));
        let needed = all[..estimator.gpus.len()].iter().map(|gpu| gpu.total() + gpu.margin).sum();
        let free = size(estimator.gpus.iter().map(|gpu| gpu.memory).sum());
        let host = self.needs.host_memory.map(|bytes| format!(" and {} on the host", size(bytes))).unwrap_or_default();
        let main = &self.footprints(self.most_offload(), self.pools(context))[0];
        let main = (!main.fits()).then(|| format!("; {} alone needs {}", main.name, size(main.total() + main.margin)));

        let options = self.options(context, |planner, context| planner.least_offload(planner.pools(context)).is_some());
        let hint = match options.is_empty() {
            true => "no option makes it fit; use a smaller model, or --device cpu".to_owned(),
            false => format!("each of these would fit: {}", options.join("; ")),
        };
        error!(
            "with a context of {context} tokens the model needs {}, and {free} is free on the GPUs{host}{}",
            size(needed),
            main.unwrap_or_default(),
            hint = hint
        )
    }

    /// Each alone reaches the `goal`, which a plan for `context` misses.
    fn options(&self, context: usize, goal: fn(&Planner, usize) -> bool) -> Vec<String> {
        let estimator = self.estimator();
        let has_flag = |option: &str| !self.needs.absent_flags.iter().any(|flag| option.starts_with(flag));
        let all: Vec<Change> = CHANGES.into_iter().filter(|(option, _)| has_flag(option)).collect();
        let changed = |changes: &[Change]| {
            let mut needs = self.needs.clone();
            changes.iter().for_each(|(_, change)| change(&mut needs));
            needs
        };
        let reaches = |changes: &[Change], context: usize| {
            let needs = changed(changes);
            Planner::frugal(estimator.architecture, estimator.sizes, estimator.gpus, &needs)
                .is_ok_and(|plan| goal(&plan, context))
        };
        let shorter = |changes: &[Change]| {
            let fits = |steps| reaches(changes, CONTEXT_STEP * steps);
            (has_flag("--context") && context > CONTEXT_STEP && fits(1))
                .then(|| CONTEXT_STEP * last_that(1, context / CONTEXT_STEP, fits))
        };
        let bits_that_fit = |(_, sizes, least): Fitting, changes: &[Change], context: Option<usize>| {
            let needs = ServingNeeds { context, ..changed(changes) };
            largest_fit(estimator.architecture, sizes, estimator.gpus, &needs)
                .ok()
                .flatten()
                .filter(|&bits| bits >= least)
        };

        let mut options = Vec::from_iter(shorter(&[]).map(|context| format!("--context {context}")));
        let single: Vec<_> = all.iter().filter(|&&change| reaches(&[change], context)).collect();
        options.extend(single.iter().map(|(option, _)| option.to_string()));
        if single.is_empty() && reaches(&all, context) {
            options.push(flags(&fewest(&all, |some| reaches(some, context)), None));
        } else if let Some(context) = shorter(&all).filter(|_| options.is_empty()) {
            options.push(flags(&fewest(&all, |some| reaches(some, context)), Some(context)));
        }
        let as_asked = |fitting: Fitting| {
            let bits = bits_that_fit(fitting, &[], self.needs.context)?;
            Some(format!("a model made with `qconv quantize {}` ({bits} bits)", fitting.0))
        };
        let with_changes = |fitting: Fitting| {
            bits_that_fit(fitting, &all, Some(context))?;
            let needed = fewest(&all, |some| bits_that_fit(fitting, some, Some(context)).is_some());
            Some(format!("a model made with `qconv quantize {} {}`", fitting.0, flags(&needed, Some(context))))
        };
        options.extend(FITTINGS.into_iter().find_map(as_asked));
        if options.is_empty() {
            options.extend(FITTINGS.into_iter().find_map(with_changes));
        }
        options
    }
}

fn flags(changes: &[Change], context: Option<usize>) -> String {
    let context = context.map(|context| format!("--context {context}"));
    context.as_deref().into_iter().chain(changes.iter().map(|&(option, _)| option)).collect::<Vec<_>>().join(" ")
}

fn size(bytes: usize) -> String {
    qconv_format::size(bytes as u64)
}
