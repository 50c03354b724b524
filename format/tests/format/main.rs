mod damage;
mod manifests;
mod model;
mod replacing;
mod round_trip;
