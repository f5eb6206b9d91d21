//! The calls. Both ends are generated from this table.

/// Expands to `$then! { the table }`.
///
/// A group names what carries its calls out: the function of the same name in the server's `driver`, `blas` or `lt`
/// library, or in the `session`'s own code. A row is `EXPORT MODE NAME | NAME… (ARGUMENTS);`.
///
/// | export | the client's library has |
/// |---|---|
/// | `own` | no such function, or one written by hand |
/// | `export` | the call as it stands |
/// | `ptsz`, `ptds` | also the form with that suffix, whose default stream is the thread's |
///
/// | mode | the client |
/// |---|---|
/// | `queued` | does not wait. A failure is reported by a later `syncs` call |
/// | `checked` | waits only the first time that it sees these arguments, apart from streams and `Varying` ones |
/// | `cached` | waits the first time, and remembers the answer |
/// | `waits` | waits |
/// | `syncs` | waits, and reports the failure of a queued call |
///
/// Each end defines the argument types. `= EXPRESSION` after one is the number of bytes that it points to, and
/// `= NUMBER` after a name is the size of that function's elements.
#[macro_export]
macro_rules! with_calls {
    ($then:ident) => { $then! {
        session {
            own waits reserve(via: Via, address: u64, len: u64);
            own waits create_context(via: Via, id: u32, gpu: u32, primary: u32, flags: u32);
            own waits destroy_context(via: Via, id: u32);
            own waits map(on: On, address: u64, len: u64);
            own waits unmap(via: Via, address: u64);
            own waits memory_info(on: On);
            own waits grant(via: Via, owner: u32, visitor: u32, allowed: u32);

            own queued upload(stream: Stream, to: Rows, bytes: Bytes);
            own queued fetch(stream: Stream, to: Rows, errand: u32);
            own queued download(stream: Stream, from: Rows, errand: u32);
            own queued copy(stream: Stream, to: Rows, from: Rows);
            own queued host_function(stream: Stream, errand: u32);
            own waits keep_with_graph(graph: Graph, errand: u32);

            own waits expose(on: On, id: u64, from: Rows);
            own waits pull(on: On, peer: u32, address: Bytes, key: Bytes, to: Rows, pitch: u64);
            own queued conceal(via: Via, id: u64);
            own queued forget_peer(via: Via, peer: u32);

            own waits load_module(on: On, id: u64, digest: [u8; 32], options: Bytes, image: Bytes);
            own waits unload_module(module: Gone<MODULE>);
            own waits get_function(module: Module, id: u64, name: Bytes);
            own waits get_global(module: Module, name: Bytes);
            own checked launch(function: Function, stream: Stream, grid: Varying<[u32; 3]>, block: [u32; 3],
                shared: u32, attributes: Attributes, parameters: Bytes);
            own cached active_clusters(function: Function, grid: [u32; 3], block: [u32; 3], shared: u32,
                attributes: Attributes);
            own waits capture_info(stream: Stream);
            own waits create_blas(on: On, id: u64);
        }
        driver {
            own syncs cuCtxSynchronize();
            export waits cuCtxGetLimit(value: Out<usize>, limit: u32);
            export waits cuCtxSetLimit(limit: u32, value: usize);
            export waits cuCtxGetCacheConfig | cuCtxGetFlags(value: Out<u32>);
            export waits cuCtxSetCacheConfig | cuCtxSetFlags(value: u32);
            own cached cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>);

            export checked cuStreamCreate(stream: New<STREAM>, flags: u32);
            export checked cuStreamCreateWithPriority(stream: New<STREAM>, flags: u32, priority: i32);
            export queued cuStreamDestroy_v2(stream: Gone<STREAM>);
            ptsz cached cuStreamGetFlags | cuStreamGetPriority(stream: Stream, value: Out<i32>);
            own syncs cuStreamSynchronize | cuStreamQuery(stream: Stream);
            own checked cuStreamWaitEvent(stream: Stream, event: PeerEvent, flags: u32);
            own checked cuStreamWaitValue32_v2 | cuStreamWriteValue32_v2(stream: Stream, word: Span = 4,
                value: Varying<u32>, flags: u32);
            own checked cuStreamWaitValue64_v2 | cuStreamWriteValue64_v2(stream: Stream, word: Span = 8,
                value: Varying<u64>, flags: u32);

            export checked cuEventCreate(event: New<EVENT>, flags: u32);
            export queued cuEventDestroy_v2(event: Gone<EVENT>);
            ptsz queued cuEventRecord(event: Event, stream: Stream);
            ptsz checked cuEventRecordWithFlags(event: Event, stream: Stream, flags: u32);
            own syncs cuEventSynchronize | cuEventQuery(event: Event);
            export waits cuEventElapsedTime(milliseconds: Out<f32>, start: Event, end: Event);

            own queued cuMemsetD8Async(to: Span = count, value: u8, count: usize, stream: Stream);
            own queued cuMemsetD16Async(to: Span = times(count, 2), value: u16, count: usize, stream: Stream);
            own queued cuMemsetD32Async(to: Span = times(count, 4), value: u32, count: usize, stream: Stream);
            own queued cuMemsetD2D8Async(to: Span = extent(width, height, pitch), pitch: usize, value: u8,
                width: usize, height: usize, stream: Stream);
            own queued cuMemsetD2D32Async(to: Span = extent(times(width, 4), height, pitch), pitch: usize,
                value: u32, width: usize, height: usize, stream: Stream);

            export cached cuFuncGetAttribute(value: Out<i32>, attribute: u32, function: Function);
            own checked cuFuncSetAttribute(function: Function, attribute: u32, value: i32);
            own checked cuFuncSetCacheConfig(function: Function, config: u32);
            export cached cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<i32>, function: Function,
                threads: i32, shared: usize);
            export cached cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: Out<i32>,
                function: Function, threads: i32, shared: usize, flags: u32);
            export cached cuOccupancyAvailableDynamicSMemPerBlock(shared: Out<usize>, function: Function,
                blocks: i32, threads: i32);
            export cached cuTensorMapEncodeTiled(map: OutBytes = 128, kind: u32, rank: u32, address: u64,
                sides: InBytes = times(rank, 8), strides: InBytes = times(rank.saturating_sub(1), 8),
                tile: InBytes = times(rank, 4), steps: InBytes = times(rank, 4), interleave: u32, swizzle: u32,
                promotion: u32, fill: u32);

            own waits cuStreamBeginCapture_v2(stream: Stream, mode: Relaxed);
            own waits cuStreamEndCapture(stream: Stream, graph: New<GRAPH>);
            own waits cuGraphInstantiateWithFlags(executable: New<EXECUTABLE>, graph: Graph, flags: u64);
            own waits cuGraphExecUpdate_v2(executable: Executable, graph: Graph, outcome: OutBytes = 24);
            export waits cuGraphClone(clone: New<GRAPH>, graph: Graph);
            export waits cuGraphGetNodes(graph: Graph, nodes: Null, count: Out<usize>);
            ptsz checked cuGraphLaunch | cuGraphUpload(executable: Executable, stream: Stream);
            export queued cuGraphDestroy(graph: Gone<GRAPH>);
            export queued cuGraphExecDestroy(executable: Gone<EXECUTABLE>);
        }
        blas {
            own waits cublasDestroy_v2(handle: Gone<BLAS>);
            own cached cublasGetProperty(property: u32, value: Out<i32>);
            export checked cublasHgemm = 2 | cublasSgemm_v2 = 4 | cublasDgemm_v2 = 8 | cublasCgemm_v2 = 8
                | cublasZgemm_v2 = 16(handle: Blas, op_a: u32, op_b: u32, m: Dim, n: Dim, k: Dim, alpha: Scalar,
                a: Address, lda: Dim, b: Address, ldb: Dim, beta: Scalar, c: Address, ldc: Dim);
            export checked cublasHgemmBatched = 2 | cublasSgemmBatched = 4 | cublasDgemmBatched = 8
                | cublasCgemmBatched = 8 | cublasZgemmBatched = 16(handle: Blas, op_a: u32, op_b: u32, m: Dim,
                n: Dim, k: Dim, alpha: Scalar, a: Address, lda: Dim, b: Address, ldb: Dim, beta: Scalar,
                c: Address, ldc: Dim, batches: Dim);
            export checked cublasHgemmStridedBatched = 2 | cublasSgemmStridedBatched = 4
                | cublasDgemmStridedBatched = 8 | cublasCgemmStridedBatched = 8
                | cublasZgemmStridedBatched = 16(handle: Blas, op_a: u32, op_b: u32, m: Dim, n: Dim, k: Dim,
                alpha: Scalar, a: Address, lda: Dim, stride_a: Stride, b: Address, ldb: Dim, stride_b: Stride,
                beta: Scalar, c: Address, ldc: Dim, stride_c: Stride, batches: Dim);
            export checked cublasSgemmEx = 4(handle: Blas, op_a: u32, op_b: u32, m: Dim, n: Dim, k: Dim,
                alpha: Scalar, a: Address, type_a: u32, lda: Dim, b: Address, type_b: u32, ldb: Dim,
                beta: Scalar, c: Address, type_c: u32, ldc: Dim);
            export checked cublasGemmEx(handle: Blas, op_a: u32, op_b: u32, m: Dim, n: Dim, k: Dim,
                alpha: Scalar = scale(compute, type_c), a: Address, type_a: u32, lda: Dim, b: Address,
                type_b: u32, ldb: Dim, beta: Scalar = scale(compute, type_c), c: Address, type_c: u32, ldc: Dim,
                compute: u32, algorithm: i32);
            export checked cublasGemmBatchedEx(handle: Blas, op_a: u32, op_b: u32, m: Dim, n: Dim, k: Dim,
                alpha: Scalar = scale(compute, type_c), a: Address, type_a: u32, lda: Dim, b: Address,
                type_b: u32, ldb: Dim, beta: Scalar = scale(compute, type_c), c: Address, type_c: u32, ldc: Dim,
                batches: Dim, compute: u32, algorithm: i32);
            export checked cublasGemmStridedBatchedEx(handle: Blas, op_a: u32, op_b: u32, m: Dim, n: Dim, k: Dim,
                alpha: Scalar = scale(compute, type_c), a: Address, type_a: u32, lda: Dim, stride_a: Stride,
                b: Address, type_b: u32, ldb: Dim, stride_b: Stride, beta: Scalar = scale(compute, type_c),
                c: Address, type_c: u32, ldc: Dim, stride_c: Stride, batches: Dim, compute: u32, algorithm: i32);
            export checked cublasSgemv_v2 = 4 | cublasDgemv_v2 = 8 | cublasCgemv_v2 = 8 | cublasZgemv_v2 = 16(
                handle: Blas, op: u32, m: Dim, n: Dim, alpha: Scalar, a: Address, lda: Dim, x: Address,
                step_x: Dim, beta: Scalar, y: Address, step_y: Dim);
            export checked cublasStrsm_v2 = 4 | cublasDtrsm_v2 = 8 | cublasCtrsm_v2 = 8 | cublasZtrsm_v2 = 16(
                handle: Blas, side: u32, fill: u32, op: u32, diagonal: u32, m: Dim, n: Dim, alpha: Scalar,
                a: Address, lda: Dim, b: Address, ldb: Dim);
            export checked cublasStrsmBatched = 4 | cublasDtrsmBatched = 8 | cublasCtrsmBatched = 8
                | cublasZtrsmBatched = 16(handle: Blas, side: u32, fill: u32, op: u32, diagonal: u32, m: Dim,
                n: Dim, alpha: Scalar, a: Address, lda: Dim, b: Address, ldb: Dim, batches: Dim);
            export checked cublasSdot_v2 = 4 | cublasDdot_v2 = 8 | cublasCdotu_v2 = 8 | cublasCdotc_v2 = 8
                | cublasZdotu_v2 = 16 | cublasZdotc_v2 = 16(handle: Blas, n: Dim, x: Address, step_x: Dim,
                y: Address, step_y: Dim, result: Answer);
            export checked cublasDotEx(handle: Blas, n: Dim, x: Address, type_x: u32, step_x: Dim, y: Address,
                type_y: u32, step_y: Dim, result: Answer = element(type_result), type_result: u32, compute: u32);
            export checked cublasSnrm2_v2 = 4 | cublasDnrm2_v2 = 8 | cublasSasum_v2 = 4 | cublasDasum_v2 = 8
                | cublasIsamax_v2 = 4 | cublasIdamax_v2 = 4(handle: Blas, n: Dim, x: Address, step: Dim,
                result: Answer);
            export checked cublasSaxpy_v2 = 4 | cublasDaxpy_v2 = 8 | cublasCaxpy_v2 = 8 | cublasZaxpy_v2 = 16(
                handle: Blas, n: Dim, alpha: Scalar, x: Address, step_x: Dim, y: Address, step_y: Dim);
            export checked cublasSscal_v2 = 4 | cublasDscal_v2 = 8 | cublasCscal_v2 = 8 | cublasZscal_v2 = 16(
                handle: Blas, n: Dim, alpha: Scalar, x: Address, step: Dim);
        }
        lt {
            export checked cublasLtMatmul(handle: Lt, operation: Operation, alpha: Scalar, a: Address,
                layout_a: Layout, b: Address, layout_b: Layout, beta: Scalar, c: Address, layout_c: Layout,
                d: Address, layout_d: Layout, algorithm: Algorithm, workspace: Address, workspace_len: usize,
                stream: Stream);
            export cached cublasLtMatmulAlgoGetHeuristic(handle: Lt, operation: Operation, layout_a: Layout,
                layout_b: Layout, layout_c: Layout, layout_d: Layout, preference: Preference, wanted: u32,
                results: OutBytes = times(wanted, 96), found: Out<i32>);
        }
    } };
}

macro_rules! ids {
    ($($group:ident { $($export:ident $mode:ident $($name:ident $(= $size:literal)?)|+ ($($arguments:tt)*);)* })*) => {
        /// A call's number is its position in the table.
        #[allow(non_camel_case_types, missing_docs)]
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Id { $($($($name,)+)*)* }

        impl Id {
            /// By number.
            pub const ALL: &[Self] = &[$($($(Self::$name,)+)*)*];
        }

        /// Each call's name, size and arguments.
        #[cfg(test)]
        pub const SIGNATURES: &[&str] = &[$($(stringify!($($name $($size)?)+ $($arguments)*),)*)*];
    };
}

with_calls!(ids);

/// The kinds of handles. The client numbers its handles, so making one needs no answer.
#[allow(missing_docs)]
pub mod kind {
    pub const STREAM: u8 = 0;
    pub const EVENT: u8 = 1;
    pub const MODULE: u8 = 2;
    pub const GRAPH: u8 = 3;
    pub const EXECUTABLE: u8 = 4;
    pub const BLAS: u8 = 5;
}
