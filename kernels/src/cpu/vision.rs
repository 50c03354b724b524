//! A vision tower's operations. Its attention lays keys and values out as pages, to share the causal one's products.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::Cpu;
use super::attention::{KV_BLOCK_PAGES, Mix, Scores, Softmax, TASK_QUERIES, exponentiate, rotate};
use super::pool::Disjoint;
use super::simd::{LANES, Simd, dispatch};
use super::tile::{self, F32, Line};
use crate::vision::{Gelu, VisionOps, head_size};
use crate::{Matrix, PAGE_TOKENS};

impl VisionOps for Cpu {
    fn layer_norm(&self, input: &Matrix, weight: &Matrix, bias: &Matrix, eps: f32) -> Matrix {
        assert_eq!([weight.columns(), bias.columns()], [input.columns(); 2], "width of a norm");
        self.build_rows(input.rows(), input.columns(), |row, output| {
            dispatch!(self.isa, |simd| standardize(simd, input.host_row(row), eps, output));
            let parameters = weight.host().iter().zip(bias.host());
            output.iter_mut().zip(parameters).for_each(|(value, (weight, bias))| *value = *value * weight + bias);
        })
    }

    fn gelu(&self, values: &mut Matrix, bias: &Matrix, form: Gelu) {
        assert_eq!((bias.rows(), bias.columns()), (1, values.columns()), "shape of a bias");
        self.each_row(values, |_, values| {
            values.iter_mut().zip(bias.host()).for_each(|(value, bias)| *value += bias);
            match form {
                Gelu::Exact => values.iter_mut().for_each(|x| *x *= 0.5 + 0.5 * libm::erff(*x * FRAC_1_SQRT_2)),
                Gelu::Tanh => dispatch!(self.isa, |simd| tanh_gelu(simd, values)),
            }
        });
    }

    fn whole_attention(&self, mut qkv: Matrix, rotary: &Matrix, heads: usize) -> Matrix {
        let rows = qkv.rows();
        let size = head_size(&qkv, rotary, heads);
        self.each_row(&mut qkv, |row, values| {
            let (cosines, sines) = rotary.host_row(row).split_at(size / 2);
            let factor = 1.0 / (size as f32).sqrt();
            values.chunks_exact_mut(size).take(2 * heads).for_each(|head| rotate(head, cosines, sines, false));
            values[..heads * size].iter_mut().for_each(|query| *query *= factor);
        });
        let part = |row: usize, index: usize| &qkv.host_row(row)[index * size..][..size];

        // A page is a line for each dimension of its keys, and then a line for each panel and token of its values.
        let pages = rows.div_ceil(PAGE_TOKENS);
        let page_lines = size + size.div_ceil(LANES) * PAGE_TOKENS;
        let mut lines = vec![Line::default(); heads * pages * page_lines];
        self.pool.chunks_mut(&mut lines, page_lines, |index, page| {
            let (keys, values) = page.split_at_mut(size);
            let head = index / pages;
            for (token, row) in (index % pages * PAGE_TOKENS..rows).take(PAGE_TOKENS).enumerate() {
                keys.iter_mut().zip(part(row, heads + head)).for_each(|(line, key)| line.0[token] = *key);
                for (panel, value) in part(row, 2 * heads + head).chunks(LANES).enumerate() {
                    values[panel * PAGE_TOKENS + token].0[..value.len()].copy_from_slice(value);
                }
            }
        });

        let mut result = Matrix::host_zeros(rows, heads * size);
        let blocks = rows.div_ceil(TASK_QUERIES);
        let output = Disjoint::new(result.host_mut());
        self.pool.run(heads * blocks, |task| {
            let head = task / blocks;
            let first = task % blocks * TASK_QUERIES;
            let queries: Vec<&[f32]> = (first..rows).take(TASK_QUERIES).map(|row| part(row, head)).collect();
            let pages = lines.chunks_exact(page_lines).skip(head * pages).take(pages).map(|page| page.split_at(size));
            let (keys, values): (Vec<&[u8]>, Vec<&[u8]>) =
                pages.map(|(keys, values)| (bytemuck::cast_slice(keys), bytemuck::cast_slice(values))).unzip();
            let Softmax { totals, mixed } = dispatch!(self.isa, |simd| attend(simd, &queries, &keys, &values, rows));
            for (row, (mixed, (_, total))) in (first..).zip(mixed.chunks_exact(size.div_ceil(LANES)).zip(totals)) {
                // SAFETY: a row's head belongs to one task.
                let output = unsafe { output.slice((row * heads + head) * size, size) };
                let mixed: &[f32] = bytemuck::cast_slice(mixed);
                output.iter_mut().zip(mixed).for_each(|(output, mixed)| *output = mixed / total);
            }
        });
        result
    }
}

#[inline(always)]
fn standardize<S: Simd>(simd: S, input: &[f32], eps: f32, output: &mut [f32]) {
    let mut sums = simd.splat(0.0);
    for values in input.chunks(LANES) {
        sums = simd.add(sums, simd.load_some(values));
    }
    let mean = simd.sum(sums) / input.len() as f32;
    output.iter_mut().zip(input).for_each(|(output, input)| *output = input - mean);
    let factor = 1.0 / (simd.sum_of_squares(output) / input.len() as f32 + eps).sqrt();
    output.iter_mut().for_each(|value| *value *= factor);
}

/// `(1 + tanh u) / 2` is `sigmoid(2u)`.
#[inline(always)]
fn tanh_gelu<S: Simd>(simd: S, values: &mut [f32]) {
    let slope = 2.0 * FRAC_2_PI.sqrt();
    for values in values.chunks_mut(LANES) {
        let x = simd.load_some(values);
        let factor = simd.mul_add(simd.mul(x, x), simd.splat(slope * 0.044715), simd.splat(slope));
        simd.store_some(simd.gated(x, simd.mul(x, factor)), values);
    }
}

/// Some queries over the pages of `rows` keys and values, a KV block at a time.
#[inline(always)]
fn attend<S: Simd>(simd: S, queries: &[&[f32]], keys: &[&[u8]], values: &[&[u8]], rows: usize) -> Softmax {
    let panels = queries[0].len().div_ceil(LANES);
    let mut running = Softmax::default();
    let mut kv_block = Softmax::default();
    let mut scores = Vec::new();
    for (index, (keys, values)) in keys.chunks(KV_BLOCK_PAGES).zip(values.chunks(KV_BLOCK_PAGES)).enumerate() {
        let seen = (rows - index * KV_BLOCK_PAGES * PAGE_TOKENS).min(keys.len() * PAGE_TOKENS);
        scores.resize(queries.len() * keys.len(), Line::default());
        tile::cover(simd, queries.len(), keys.len(), &mut Scores::<F32> { queries, keys, scores: &mut scores });
        kv_block.totals.clear();
        for scores in scores.chunks_exact_mut(keys.len()) {
            kv_block.totals.push(exponentiate(simd, scores, 0..seen));
        }
        kv_block.mixed.resize(queries.len() * panels, Line::default());
        let mut mix = Mix::<F32> { scores: &scores, values, mixed: &mut kv_block.mixed, panels };
        tile::cover(simd, queries.len(), panels, &mut mix);
        if index == 0 {
            std::mem::swap(&mut running, &mut kv_block);
        } else {
            running.merge(simd, &kv_block.totals, &kv_block.mixed);
        }
    }
    running
}
