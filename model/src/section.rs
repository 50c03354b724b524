//! The tensors of one section of a model, on a device.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::FixedState;
use qconv_error::{Context, Result};
use qconv_format::{Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{Inference, Matrix, Precision, Recycled, Weights, blocks};

use crate::selection::Selection;

/// Clones share the tensors.
#[derive(Clone)]
pub(crate) struct Tensors {
    pub(crate) device: Arc<dyn Inference>,
    eps: f32,
    /// Every operation looks here, so the hash is a fast one.
    weights: HashMap<Role, Arc<Weights>, FixedState>,
    parameters: HashMap<Role, Arc<Matrix>, FixedState>,
}

impl Tensors {
    pub(crate) fn load(
        device: Arc<dyn Inference>,
        source: &dyn TensorSource,
        section: Section,
        precision: Precision,
        select: impl Fn(&TensorSpec) -> Option<Selection>,
    ) -> Result<Self> {
        let architecture = source.architecture();
        let mut tensors =
            Self { device, eps: architecture.norm_eps, weights: HashMap::default(), parameters: HashMap::default() };
        for spec in &architecture.section_tensors(section) {
            let Some(selection) = select(spec) else { continue };
            let loaded = tensors.load_one(source, spec, &selection, precision);
            loaded.with_context(|| format!("cannot load `{}`", spec.name))?;
        }
        Ok(tensors)
    }

    pub(crate) fn load_one(
        &mut self,
        source: &dyn TensorSource,
        spec: &TensorSpec,
        selection: &Selection,
        precision: Precision,
    ) -> Result<()> {
        let shape = selection.shape();
        let dtype = source.dtype(spec);
        let bytes = selection.read(source, spec)?;
        if spec.role == Role::DeltaConv {
            let values = blocks::decode(dtype, &bytes);
            let taps = shape.columns;
            let by_tap = (0..taps).flat_map(|tap| values.iter().skip(tap).step_by(taps)).copied().collect();
            self.set_parameter(spec.role, self.device.upload(taps, shape.rows, by_tap));
        } else if spec.role.is_always_f32() {
            self.set_parameter(spec.role, self.device.upload(1, shape.columns, blocks::decode(dtype, &bytes)));
        } else {
            self.set_weights(spec.role, self.device.load(shape, dtype, precision, &bytes)?.into());
        }
        Ok(())
    }

    pub(crate) fn set_weights(&mut self, role: Role, weights: Arc<Weights>) {
        self.weights.insert(role, weights);
    }

    fn set_parameter(&mut self, role: Role, values: Matrix) {
        self.parameters.insert(role, Arc::new(values));
    }

    pub(crate) fn weights(&self, role: Role) -> &Weights {
        self.shared_weights(role)
    }

    pub(crate) fn shared_weights(&self, role: Role) -> &Arc<Weights> {
        self.weights.get(&role).unwrap_or_else(|| panic!("the {role:?} weights are not loaded"))
    }

    pub(crate) fn optional_parameter(&self, role: Role) -> Option<&Matrix> {
        self.parameters.get(&role).map(Arc::as_ref)
    }

    pub(crate) fn parameter(&self, role: Role) -> &Matrix {
        self.optional_parameter(role).unwrap_or_else(|| panic!("the {role:?} parameter is not loaded"))
    }

    pub(crate) fn eps(&self) -> f32 {
        self.eps
    }

    pub(crate) fn norm(&self, role: Role, input: &Matrix) -> Matrix {
        self.device.rms_norm(input, self.parameter(role), self.eps)
    }

    /// Layers that share an input run as one operation.
    pub(crate) fn linears<const N: usize>(&self, roles: [Role; N], input: &Matrix) -> [Matrix; N] {
        one_each(self.device.linear(input, &roles.map(|role| self.weights(role))))
    }

    pub(crate) fn linear(&self, role: Role, input: &Matrix) -> Matrix {
        let [output] = self.linears([role], input);
        output
    }
}

pub(crate) fn one_each<const N: usize>(outputs: Vec<Matrix>) -> [Matrix; N] {
    assert_eq!(outputs.len(), N, "a device gives one output for each weight matrix");
    let mut outputs = Recycled::from(outputs).into_iter();
    std::array::from_fn(|_| outputs.next().expect("they were counted"))
}
