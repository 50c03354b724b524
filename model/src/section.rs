//! The tensors of one section of a model, on a device.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use qconv_format::{Role, Section, TensorSource, TensorSpec};
use qconv_kernels::{Device, Matrix, Precision, Weights};

/// Clones share the tensors.
#[derive(Clone)]
pub(crate) struct Tensors {
    pub(crate) device: Arc<dyn Device>,
    eps: f32,
    weights: HashMap<Role, Arc<Weights>>,
    parameters: HashMap<Role, Arc<Matrix>>,
}

impl Tensors {
    pub(crate) fn load(
        device: Arc<dyn Device>,
        source: &dyn TensorSource,
        section: Section,
        precision: Precision,
        wanted: impl Fn(Role) -> bool,
    ) -> Result<Self> {
        let architecture = source.architecture();
        let mut tensors =
            Self { device, eps: architecture.norm_eps, weights: HashMap::new(), parameters: HashMap::new() };
        for spec in architecture.section_tensors(section).iter().filter(|spec| wanted(spec.role)) {
            tensors.load_one(source, spec, precision).with_context(|| format!("cannot load `{}`", spec.name))?;
        }
        Ok(tensors)
    }

    fn load_one(&mut self, source: &dyn TensorSource, spec: &TensorSpec, precision: Precision) -> Result<()> {
        if spec.role == Role::DeltaConv {
            let (values, taps) = (source.read_f32(spec)?, spec.columns());
            let by_tap = (0..taps).flat_map(|tap| values.iter().skip(tap).step_by(taps)).copied().collect();
            self.set_parameter(spec.role, self.device.upload(taps, spec.rows(), by_tap));
        } else if spec.role.is_always_f32() {
            self.set_parameter(spec.role, self.device.upload(1, spec.columns(), source.read_f32(spec)?));
        } else {
            let weights = self.device.load(spec.weight_shape(), source.dtype(spec), precision, &source.read(spec)?)?;
            self.set_weights(spec.role, weights);
        }
        Ok(())
    }

    pub(crate) fn set_weights(&mut self, role: Role, weights: Weights) {
        self.weights.insert(role, Arc::new(weights));
    }

    pub(crate) fn set_parameter(&mut self, role: Role, values: Matrix) {
        self.parameters.insert(role, Arc::new(values));
    }

    pub(crate) fn weights(&self, role: Role) -> &Weights {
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
    outputs.try_into().unwrap_or_else(|_| panic!("a device gives one output for each weight matrix"))
}
