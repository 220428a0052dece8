/* Lays the functions that a decode call runs side by side. From cold caches, each further page of code
   costs the call up to a microsecond. The patterns are parts of mangled names, and one may match nothing. */
SECTIONS {
  .text.decode : {
    /* What all halves run: nanobind's instances, and the GPU's launches. */
    *(.text._Z*nb_inst_ptr* .text._Z*nb_inst_state_* .text._Z*nb_inst_alloc* .text._Z*inst_new_int*)
    *(.text._Z*inst_dealloc* .text._Z*wrap_destruct*PendingCall* .text._Z*wrap_destruct*StartedCall*)
    *(.text._Z*CudaDevice4call* .text._Z*CudaDevice10capture_of* .text._Z*CudaDevice11synchronous*)
    *(.text._Z*CudaDevice9check_sms* .text._Z*CudaDevice8dispatch* .text._Z*CudaDevice7combine*)
    *(.text._ZN5ferry11DeviceScope* .text._ZN5ferry15current_context* .text._ZN5ferry6Driver3get*)
    *(.text._ZN5ferry5check* .text._ZN5ferry3Jit6kernel* .text._ZN5ferry*_geometry*)
    *(.text._Z*_Function_handler*HostDispatcher4send* .text._Z*_Function_handler*HostCombiner4send*)
    *(.text._Z*_Function_handler*HostCombiner5start* .text._Z*_Function_handler*PendingCall5queue*)
    *(.text._Z*_Sp_counted_base*_M_releaseEv)

    /* The receive halves. */
    *(.text._ZZN5ferry9BlockPool4make* .text._Z*queue_with_passes* .text._ZN5ferry*queue_last_steps*)
    *(.text._ZN5ferry8Exchange7receive* .text._Z*call_as_hook* .text._Z*_GLOBAL_*receive_without_gradients*)

    /* The send halves, and the whole calls. */
    *(.text._Z*_GLOBAL_*make_public* .text._ZN5ferry14CallSignatures4sign* .text._ZNK*_HashtableIj*string*)
    *(.text._Z*8shape_of* .text._ZN5ferry16window_bytes_for* .text._ZN5ferry14HostDispatcher4Work*allocate*)
    *(.text._ZNK5ferry*Device17ring_depth_to_use*)
    *(.text._ZN5ferry8Exchange4send* .text._Z*start_known_form*)
    *(.text._ZN5ferry8Exchange8dispatch* .text._ZN5ferry8Exchange7combine*)
  }
}
INSERT BEFORE .text;
