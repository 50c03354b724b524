//! `qconv completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::arguments::Arguments;
use crate::output::print;

pub(super) fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write, as on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "qconv", &mut script);
    print(&String::from_utf8_lossy(&script)).map(drop)
}
