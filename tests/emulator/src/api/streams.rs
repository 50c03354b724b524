//! Streams, events and graphs.

use std::sync::Arc;

use super::Out;
use crate::{
    driver::{CaptureMode, Driver, Event, Handle, Place, current_device, lock},
    error::{Result, ensure},
    settings::{Defect, SETTINGS},
};

const STREAM_NON_BLOCKING: u32 = 1;

fn with_stream<T>(handle: Handle, work: impl FnOnce(&mut Driver, usize) -> Result<T>) -> Result<T> {
    let mut driver = lock();
    let stream = driver.stream(handle)?;
    work(&mut driver, stream)
}

export! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        stream.set(lock().create_stream(current_device()?, flags & STREAM_NON_BLOCKING == 0))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        lock().destroy_stream(stream)
    }

    fn cuStreamSynchronize(stream: Handle) {
        with_stream(stream, |driver, stream| driver.wait_for_stream(stream, "cuStreamSynchronize"))
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        with_stream(stream, |driver, stream| driver.queue_wait(stream, event))
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        let created = Event { device: current_device()?, ..Event::default() };
        event.set(lock().events.insert(created))
    }

    fn cuEventDestroy_v2(event: Handle) {
        lock().events.remove(event).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        with_stream(stream, |driver, stream| driver.record_event(event, stream))
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
        ensure!((mode as usize) < modes.len(), InvalidValue, "unknown capture mode {mode}");
        with_stream(stream, |driver, stream| driver.begin_capture(stream, modes[mode as usize]))
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let captured = with_stream(stream, Driver::end_capture)?;
        graph.set(lock().graphs.insert(Arc::new(captured)))
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        let graph = lock().graphs.get(graph)?.clone();
        let has_memory = SETTINGS.defect != Some(Defect::Capture);
        ensure!(has_memory, OutOfMemory, "there is no memory for the graph, as EMULATED_FAULT asks");
        executable.set(lock().executable_graphs.insert(graph))
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let graph = lock().executable_graphs.get(executable)?.clone();
        let stream = lock().stream(stream)?;
        Place::enter(stream, "launching a graph", |place| place.replay(&graph))
    }

    fn cuGraphDestroy(graph: Handle) {
        lock().graphs.remove(graph).map(drop)
    }

    fn cuGraphExecDestroy(executable: Handle) {
        lock().executable_graphs.remove(executable).map(drop)
    }
}
