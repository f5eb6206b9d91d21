//! Streams, events and graphs.

use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::kind::*;

use crate::arguments::{Event, Executable, Gone, Graph, New, Null, Stream};
use crate::calls;
use crate::driver::graph::*;
use crate::driver::stream::*;

same_as! {
    cudaStreamCreateWithFlags = calls::cuStreamCreate[stream: New<STREAM>, flags: u32];
    cudaStreamCreateWithPriority = calls::cuStreamCreateWithPriority[stream: New<STREAM>, flags: u32, priority: i32];
    cudaStreamDestroy = calls::cuStreamDestroy_v2[stream: Gone<STREAM>];
    cudaStreamSynchronize[ptsz] = cuStreamSynchronize[stream: Stream];
    cudaStreamQuery[ptsz] = cuStreamQuery[stream: Stream];
    cudaStreamWaitEvent[ptsz] = cuStreamWaitEvent[stream: Stream, event: Event, flags: u32];
    cudaStreamGetFlags[ptsz] = calls::cuStreamGetFlags[stream: Stream, flags: Out<i32>];
    cudaStreamGetPriority[ptsz] = calls::cuStreamGetPriority[stream: Stream, priority: Out<i32>];
    cudaStreamGetDevice[ptsz] = cuStreamGetDevice[stream: Stream, ordinal: Out<i32>];
    cudaStreamGetId[ptsz] = cuStreamGetId[stream: Stream, id: Out<u64>];
    cudaStreamAddCallback[ptsz] = cuStreamAddCallback[stream: Stream, function: Callback, data: usize, flags: u32];
    cudaLaunchHostFunc[ptsz] = cuLaunchHostFunc[stream: Stream, function: HostFunction, data: usize];

    cudaEventCreateWithFlags = calls::cuEventCreate[event: New<EVENT>, flags: u32];
    cudaEventDestroy = calls::cuEventDestroy_v2[event: Gone<EVENT>];
    cudaEventRecord[ptsz] = calls::cuEventRecord[event: Event, stream: Stream];
    cudaEventRecordWithFlags[ptsz] = calls::cuEventRecordWithFlags[event: Event, stream: Stream, flags: u32];
    cudaEventSynchronize = cuEventSynchronize[event: Event];
    cudaEventQuery = cuEventQuery[event: Event];
    cudaEventElapsedTime | cudaEventElapsedTime_v2 = cuEventElapsedTime_v2[
        milliseconds: Out<f32>, start: Event, end: Event
    ];

    cudaStreamBeginCapture[ptsz] = cuStreamBeginCapture_v2[stream: Stream, mode: u32];
    cudaStreamEndCapture[ptsz] = cuStreamEndCapture[stream: Stream, graph: Out<u64>];
    cudaStreamIsCapturing[ptsz] = cuStreamIsCapturing[stream: Stream, status: Out<u32>];
    cudaStreamGetCaptureInfo_v2[ptsz] = cuStreamGetCaptureInfo_v2[
        stream: Stream, status: Out<u32>, id: Out<u64>, graph: Out<u64>, nodes: Out<u64>, count: Out<usize>
    ];
    // CUDA 13 has given the plain name to CUDA 12's third form.
    cudaStreamGetCaptureInfo | cudaStreamGetCaptureInfo_v3[ptsz] = cuStreamGetCaptureInfo_v3[
        stream: Stream, status: Out<u32>, id: Out<u64>, graph: Out<u64>, nodes: Out<u64>, edges: usize,
        count: Out<usize>
    ];
    cudaGraphInstantiate | cudaGraphInstantiateWithFlags = cuGraphInstantiateWithFlags[
        executable: New<EXECUTABLE>, graph: Graph, flags: u64
    ];
    cudaGraphExecUpdate = cuGraphExecUpdate_v2[executable: Executable, graph: Graph, outcome: Out<[u64; 3]>];
    cudaGraphClone = calls::cuGraphClone[clone: New<GRAPH>, graph: Graph];
    cudaGraphGetNodes = calls::cuGraphGetNodes[graph: Graph, nodes: Null, count: Out<usize>];
    cudaGraphLaunch[ptsz] = calls::cuGraphLaunch[executable: Executable, stream: Stream];
    cudaGraphUpload[ptsz] = calls::cuGraphUpload[executable: Executable, stream: Stream];
    cudaGraphDestroy = calls::cuGraphDestroy[graph: Gone<GRAPH>];
    cudaGraphExecDestroy = calls::cuGraphExecDestroy[executable: Gone<EXECUTABLE>];
    cudaUserObjectCreate = cuUserObjectCreate[place: Out<u64>, data: usize, destroy: HostFunction, count: u32, flags: u32];
    cudaUserObjectRetain = cuUserObjectRetain[object: u64, count: u32];
    cudaUserObjectRelease = cuUserObjectRelease[object: u64, count: u32];
    cudaGraphRetainUserObject = cuGraphRetainUserObject[graph: Graph, object: u64, count: u32, flags: u32];
}

exports! { super::status;
    fn cudaThreadExchangeStreamCaptureMode(mode: Out<u32>) {
        cuThreadExchangeStreamCaptureMode(mode)
    }
    fn cudaStreamCreate(stream: New<STREAM>) {
        cudaStreamCreateWithFlags(stream, 0)
    }
    fn cudaEventCreate(event: New<EVENT>) {
        cudaEventCreateWithFlags(event, 0)
    }
}
