//! A checkpoint that is too large for any machine.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::json;

use crate::in_tests;

/// Of 5 TiB, whose files are holes.
pub fn write_checkpoint(folder: &Path) {
    const WIDTH: usize = 1 << 17;
    const LAYERS: usize = 24;
    fs::create_dir(folder).unwrap();
    fs::copy(in_tests("fixtures/tiny-dense/tokenizer.json"), folder.join("tokenizer.json")).unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128, "vocab_size": 4096,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": true,
        "eos_token_id": 0,
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let mut tensors = vec![("embed_tokens".to_owned(), vec![4096, WIDTH]), ("norm".to_owned(), vec![WIDTH])];
    for layer in 0..LAYERS {
        let mut add = |names: &[&str], shape: &[usize]| {
            tensors.extend(names.iter().map(|name| (format!("layers.{layer}.{name}"), shape.to_vec())));
        };
        add(&["input_layernorm", "post_attention_layernorm"], &[WIDTH]);
        add(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], &[128, WIDTH]);
        add(&["self_attn.o_proj"], &[WIDTH, 128]);
        add(&["mlp.gate_proj", "mlp.up_proj"], &[2 * WIDTH, WIDTH]);
        add(&["mlp.down_proj"], &[WIDTH, 2 * WIDTH]);
    }
    let mut header = json!({});
    let mut end = 0;
    for (name, shape) in tensors {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        header[format!("model.{name}.weight")] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = header.to_string();
    let mut file = fs::File::create(folder.join("model.safetensors")).unwrap();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
}
