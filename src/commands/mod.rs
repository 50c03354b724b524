//! One module for each group of commands.

mod artifact;
mod bench;
mod chat;
mod completions;
mod disk;
mod eval;
mod kernels;
mod make;
mod plan;
mod publish;
mod quantize;
mod quants;
mod serve;
mod summary;

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use qconv_error::{Error, Result};
use qconv_format::Architecture;
use qconv_runtime::{Hardware, ModelOptions, Observer};
use qconv_serve::Service;

use crate::arguments::{Arguments, Command};
use crate::output::{note, note_piece, print, warn};
use crate::{allocator, own_program, progress, settings};

/// The options that every command takes, and the terminal as the runtime's observer.
#[derive(Clone)]
struct Common {
    hardware: Hardware,
    json: bool,
    cpu_fallback: Arc<OnceLock<Error>>,
}

impl Common {
    /// Prints a result in the form that was asked for.
    fn print(&self, json: impl serde::Serialize, text: impl Display) -> Result<()> {
        if self.json { print(serde_json::to_string_pretty(&json)? + "\n") } else { print(text) }
    }

    /// For the end of a long start or job, by when the first warning has scrolled away.
    fn repeat_fallback_warning(&self) {
        self.cpu_fallback.get().into_iter().for_each(warn);
    }

    fn start_service(&self, model: Option<&str>, options: &ModelOptions) -> Result<Service> {
        own_program::isolate_templates();
        let model = qconv_runtime::load(settings::model(model)?, options, self)?;
        settings::remember(&model.source);
        // What loading has freed must count as free when the context is chosen.
        allocator::give_back_freed_memory();
        model.into_service().inspect(|_| allocator::give_back_freed_memory())
    }
}

impl Observer for Common {
    fn note(&self, message: &dyn Display) {
        note(message);
    }

    fn warn(&self, warning: &dyn Display) {
        warn(warning);
    }

    fn fell_back_to_cpu(&self, warning: Error) {
        warn(self.cpu_fallback.get_or_init(|| warning));
    }

    fn planned(&self, architecture: &Architecture, plan: &qconv_model::plan::MemoryPlan) {
        note_piece(&plan::table(architecture, plan));
    }

    fn byte_progress(&self, activity: &'static str) -> Box<dyn Fn(u64, u64) + Sync> {
        Box::new(progress::bytes(activity))
    }

    fn download_progress(&self) -> Box<dyn qconv_hub::Progress> {
        Box::new(progress::Downloads::default())
    }
}

pub fn run(Arguments { command, device, threads, json }: Arguments) -> Result<()> {
    let hardware = Hardware::parse(&device, threads)?;
    if !matches!(command, Command::TemplateWorker) {
        rayon::ThreadPoolBuilder::new().num_threads(hardware.threads()).build_global()?;
    }
    let common = &Common { hardware, json, cpu_fallback: Arc::default() };
    let server = quants::server_of(&command, &common.hardware);
    dispatch(common, command).or_else(|error| match error.downcast_ref() {
        Some(needed) => quants::offer(common, needed, &server),
        None => Err(error),
    })
}

fn dispatch(common: &Common, command: Command) -> Result<()> {
    match command {
        Command::Pull(arguments) => disk::pull(common, arguments),
        Command::Convert(arguments) => make::convert(common, arguments),
        Command::Calibrate(arguments) => make::calibrate(common, arguments),
        Command::Quantize(arguments) => quantize::quantize(common, arguments),
        Command::Eval(arguments) => eval::eval(common, arguments),
        Command::Inspect(arguments) => artifact::inspect(common, arguments),
        Command::Verify(arguments) => artifact::verify(common, arguments),
        Command::Export(arguments) => artifact::export(common, arguments),
        Command::Publish(arguments) => publish::publish(common, arguments),
        Command::Keygen(arguments) => publish::keygen(common, arguments),
        Command::List => disk::list(common),
        Command::Rm(arguments) => disk::rm(common, arguments),
        Command::Run(arguments) => chat::run(common, arguments),
        Command::Serve(arguments) => serve::serve(common, arguments),
        Command::Bench(arguments) => bench::bench(common, arguments),
        Command::Plan(arguments) => plan::plan(common, arguments),
        Command::Doctor(arguments) => kernels::doctor(common, arguments),
        Command::Compile(arguments) => kernels::compile(common, arguments),
        Command::Generate(arguments) => make::generate(common, arguments),
        Command::Completions { shell } => completions::completions(shell),
        Command::DoctorWorker => qconv_runtime::doctor::answer_tasks(&common.hardware, common),
        Command::TemplateWorker => qconv_model::run_template_worker(),
    }
}
