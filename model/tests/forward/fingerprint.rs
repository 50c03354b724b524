use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use qconv_convert::Checkpoint;
use qconv_convert::synthetic::{Synthetic, tiny_moe};
use qconv_format::{Architecture, TensorSource, TensorSpec};
use qconv_kernels::{DType, KvType, Precision, Reference};
use qconv_model::fingerprint;

use crate::{cpu, fixture, load};

/// A model in which one tensor's rows are in reverse order.
struct Scrambled<'a>(&'a dyn TensorSource, &'a str);

impl TensorSource for Scrambled<'_> {
    fn architecture(&self) -> &Architecture {
        self.0.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.0.dtype(spec)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> anyhow::Result<Cow<'_, [u8]>> {
        let bytes = self.0.read_rows(spec, rows)?;
        if spec.name != self.1 {
            return Ok(bytes);
        }
        Ok(bytes.rchunks(self.dtype(spec).row_bytes(spec.columns())).collect::<Vec<_>>().concat().into())
    }

    fn file(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.0.file(name)
    }
}

#[test]
fn another_device_and_cache_type_pass() {
    let dense = Checkpoint::open(fixture()).unwrap();
    let moe = Synthetic::new(tiny_moe(), 1);
    for source in [&dense as &dyn TensorSource, &moe] {
        let recorded = fingerprint::record(Arc::new(Reference), source, drop).unwrap();
        assert_eq!((recorded.logits[0].tokens.len(), recorded.mtp_logits.len()), (32, 4));
        for kv_type in [KvType::Q8, KvType::Q4] {
            fingerprint::check(&load(cpu(), source, Precision::Reduced), kv_type, &recorded, None).unwrap();
        }
    }
}

#[test]
fn the_first_wrong_part_is_named() {
    let source = Checkpoint::open(fixture()).unwrap();
    let recorded = fingerprint::record(cpu(), &source, drop).unwrap();
    for (tensor, part) in [("blk.1.ffn_down.weight", "layer 1 "), ("blk.4.nextn.eh_proj.weight", "the MTP layer")] {
        let model = load(cpu(), &Scrambled(&source, tensor), Precision::Reduced);
        for kv_type in [KvType::Bf16, KvType::Q4] {
            let message = fingerprint::check(&model, kv_type, &recorded, None).unwrap_err().to_string();
            assert!(message.contains(part), "{message}");
        }
    }
}

#[test]
fn a_record_that_does_not_fit_is_refused() {
    let source = Synthetic::new(tiny_moe(), 1);
    let model = load(cpu(), &source, Precision::Reduced);
    let recorded = fingerprint::record(cpu(), &source, drop).unwrap();
    let mut damaged = [recorded.clone(), recorded.clone(), recorded.clone(), recorded];
    damaged[0].tokens[0] = u32::MAX;
    damaged[1].layers[0].experts[0] = 999;
    damaged[2].layers.pop();
    damaged[3].logits.clear();
    assert!(damaged.iter().all(|record| fingerprint::check(&model, KvType::Bf16, record, None).is_err()));
}

#[test]
fn a_wrong_vision_tower_is_caught_at_its_first_wrong_part() {
    let source = Checkpoint::open(fixture()).unwrap();
    let recorded = fingerprint::record(Arc::new(Reference), &source, drop).unwrap().vision;
    let mut model = load(cpu(), &source, Precision::Reduced);
    model.load_tower(&source, 1).unwrap();
    fingerprint::check_tower(model.tower().unwrap(), &recorded).unwrap();
    assert!(fingerprint::check_tower(model.tower().unwrap(), &recorded[1..]).is_err());
    for (tensor, part) in [
        ("v.patch_embd.weight.1", "patch embedding"),
        ("v.blk.0.attn_qkv.weight", "block 0 "),
        ("v.blk.0.attn_out.weight", "block 0 "),
        ("v.blk.1.ffn_up.weight", "block 1 "),
        ("mm.2.weight", "merger"),
    ] {
        model.load_tower(&Scrambled(&source, tensor), 64).unwrap();
        let message = fingerprint::check_tower(model.tower().unwrap(), &recorded).expect_err(tensor).to_string();
        assert!(message.contains(part), "{tensor}: {message}");
    }
}
