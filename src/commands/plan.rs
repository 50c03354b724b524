//! `qconv plan`, and the table that every command prints when it loads a model on GPUs.

use qconv_error::Result;
use qconv_format::{Architecture, Section, size};
use qconv_model::Share;
use qconv_model::plan::{Footprint, MemoryPlan, Saving};
use qconv_runtime::{ModelOptions, PlannedModel};

use super::Common;
use crate::output::note;
use crate::{arguments, settings};

pub(super) fn plan(
    common: &Common,
    arguments::Plan { source, companions, bits, codec, server }: arguments::Plan,
) -> Result<()> {
    let location = settings::model(source.as_deref())?;
    let options = ModelOptions { companions: companions.read(), ..server.options(&common.hardware) };
    let PlannedModel { architecture, bits, plan, advice } =
        qconv_runtime::plan(&location, bits, codec, &options, common)?;
    advice.into_iter().for_each(note);
    let assumption = bits.map(|bits| format!("at {bits} bits per weight, ")).unwrap_or_default();
    common.print(&plan, assumption + &table(&architecture, &plan))
}

pub(super) fn table(architecture: &Architecture, plan: &MemoryPlan) -> String {
    type Column = (&'static str, fn(&Footprint) -> usize);
    let columns: [Column; 9] = [
        ("weights", |device| device.weights),
        ("MTP head", |device| device.mtp_head),
        ("vision", |device| device.vision),
        ("KV pages", |device| device.kv_pages),
        ("states", |device| device.states),
        ("scratch", |device| device.scratch),
        ("total", Footprint::total),
        ("margin", |device| device.margin),
        ("of", |device| device.memory.unwrap_or(0)),
    ];
    let mut cells =
        vec![[vec!["device".to_owned()], plan.devices.iter().map(|device| device.name.clone()).collect()].concat()];
    for (title, bytes) in columns.into_iter().filter(|(_, bytes)| plan.devices.iter().any(|device| bytes(device) > 0)) {
        let sizes = plan.devices.iter().map(bytes).map(|bytes| if bytes > 0 { size(bytes as u64) } else { "-".into() });
        cells.push([title.to_owned()].into_iter().chain(sizes).collect());
    }
    let mut text = format!("a context of {} tokens, shared by up to {} requests:\n", plan.context, plan.parallel);
    for row in 0..=plan.devices.len() {
        for column in &cells {
            text += &format!("{:>1$}  ", column[row], column.iter().map(String::len).max().unwrap_or(0));
        }
        text += &row.checked_sub(1).map_or("holds".into(), |device| holdings(architecture, plan, device));
        text.push('\n');
    }
    if !plan.savings.is_empty() {
        let savings = Vec::from_iter(plan.savings.iter().map(|&saving| describe(saving, plan)));
        text += &format!("to save GPU memory: {}\n", savings.join("; "));
    }
    if let Some(options) = &plan.to_avoid_offload {
        text += &match options.is_empty() {
            true => "the CPU's part slows it down, and only more GPU memory avoids that\n".into(),
            false => format!("the CPU's part slows it down; each of these avoids that: {}\n", options.join("; ")),
        };
    }
    text
}

fn describe(saving: Saving, plan: &MemoryPlan) -> String {
    match saving {
        Saving::HostEmbedding => format!("the embedding ({}) stays on the host", size(plan.host_embedding as u64)),
        Saving::HalfPieces => "prompts go in pieces of 256 tokens".into(),
        Saving::QuarterPieces => "prompts go in pieces of 128 tokens".into(),
        Saving::SharedExperts => "two GPUs share a layer's experts".into(),
        Saving::TwoRequests | Saving::OneRequest => "fewer requests run at once".into(),
        Saving::TwoSnapshots => "the prompt cache keeps fewer states".into(),
    }
}

/// Such as `embedding, output, layers 0-17`.
fn holdings(architecture: &Architecture, plan: &MemoryPlan, device: usize) -> String {
    let kind = |(layer, shares): (usize, &Vec<Share>)| {
        let share = shares.iter().find(|share| share.device == device)?;
        let whole = Share::whole(device, architecture, Section::Layer(layer));
        Some(match (share.heads == whole.heads, share.heads.is_empty()) {
            (true, _) => "layers",
            (_, true) if share.experts != whole.experts => "some experts of layers",
            (_, true) => "routed experts of layers",
            _ => "shares of layers",
        })
    };
    let kinds: Vec<_> = plan.placement.layers.iter().enumerate().map(kind).enumerate().collect();
    let runs = kinds
        .chunk_by(|a, b| a.1 == b.1)
        .filter_map(|run| Some(format!("{} {}-{}", run[0].1?, run[0].0, run[run.len() - 1].0)));
    let ends = if plan.placement.embedding_on_host { "output" } else { "embedding, output" };
    let parts: Vec<String> = (device == 0).then(|| ends.to_owned()).into_iter().chain(runs).collect();
    if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
}
