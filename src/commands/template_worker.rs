//! The hidden command by which `run` and `serve` keep a model's chat template in a process of its own.

use crate::output::warn;
use crate::own_program;

pub(super) fn isolate_templates() {
    if qconv_model::isolate_templates(|| own_program::command("template-worker")).is_err() {
        warn("qconv cannot start a copy of itself, so a faulty chat template could crash it");
    }
}
