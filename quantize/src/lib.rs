//! The pipeline that makes an artifact.
