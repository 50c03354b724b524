//! One module for each group of commands.

mod artifact;
mod bench;
mod chat;
mod disk;
mod eval;
mod keygen;
mod load;
mod make;
mod prepare;
mod publish;
mod pull;
mod serve;
mod summary;

use std::sync::Arc;

use anyhow::{Result, bail};
use qconv_kernels::{Cpu, Device};
use qconv_quantize::WrongCall;

use crate::arguments::{Arguments, Command};

/// The options that every command takes.
struct Common {
    threads: usize,
    json: bool,
}

impl Common {
    fn device(&self) -> Arc<dyn Device> {
        Arc::new(Cpu::new(self.threads))
    }
}

pub fn run(Arguments { mut command, device, threads, json }: Arguments) -> Result<()> {
    match device.as_str() {
        "auto" | "cpu" => {}
        name if name.starts_with("cuda") => bail!("this qconv cannot use CUDA\nhint: use --device cpu"),
        name => bail!(WrongCall(format!("`{name}` is not a device\nhint: use auto or cpu"))),
    }
    let threads = threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    let common = &Common { threads, json };
    prepare::prepare(&mut command)?;
    match command {
        Command::Pull(arguments) => pull::pull(common, arguments),
        Command::Convert(arguments) => make::convert(common, arguments),
        Command::Calibrate(arguments) => make::calibrate(common, arguments),
        Command::Quantize(arguments) => make::quantize(common, arguments),
        Command::Eval(arguments) => eval::eval(common, arguments),
        Command::Inspect(arguments) => artifact::inspect(common, arguments),
        Command::Verify(arguments) => artifact::verify(common, arguments),
        Command::Export(arguments) => artifact::export(common, arguments),
        Command::Publish(arguments) => publish::publish(common, arguments),
        Command::Keygen(arguments) => keygen::keygen(common, arguments),
        Command::List => disk::list(common),
        Command::Rm(arguments) => disk::rm(common, arguments),
        Command::Run(arguments) => chat::run(common, arguments),
        Command::Serve(arguments) => serve::serve(common, arguments),
        Command::Bench(arguments) => bench::bench(common, arguments),
    }
}
